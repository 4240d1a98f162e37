"""Names of a model's inputs: atlas regions and families of anatomical features."""
