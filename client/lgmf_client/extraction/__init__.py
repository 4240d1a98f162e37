"""Extract a site directory from preprocessed images."""
