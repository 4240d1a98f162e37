"""The networks, the linear algebra and the losses. Nothing here depends on Flower or on files."""
