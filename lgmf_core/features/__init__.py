"""Feature extraction, harmonisation and splitting: from site data to model inputs."""
