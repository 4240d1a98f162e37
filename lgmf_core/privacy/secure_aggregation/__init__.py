"""Secure aggregation: the coordinator learns only the total of the sites' vectors."""
