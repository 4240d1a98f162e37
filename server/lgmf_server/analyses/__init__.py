"""The analyses of a study. Each is a sequence of aggregate queries."""
