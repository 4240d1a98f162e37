"""Statistics that can be computed from aggregates over sites."""
