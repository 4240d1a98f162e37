"""The protocol between the coordinator and the sites: plans, queries and their envelopes."""
