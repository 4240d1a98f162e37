"""Interpretation of the trained model, from aggregates or from its released weights."""
