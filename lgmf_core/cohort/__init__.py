"""Readers that load and validate a site's files."""
