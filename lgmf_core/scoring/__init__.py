"""Score subjects with the global model, personalise it to a site, and attribute its logits."""
