"""The server-side steps that fit one fold's model from aggregates."""
