"""Site identities, secure aggregation and differential privacy."""
