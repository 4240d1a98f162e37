"""Plausibility and consistency checks on parsed site data."""
