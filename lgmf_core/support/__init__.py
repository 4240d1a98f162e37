"""Shared utilities: errors, serialisation, settings, storage, pages and the command line."""
