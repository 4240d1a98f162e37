"""Secure aggregation at the coordinator, with the plan and the journal that it requires."""
