"""Whether a block helps a model, and at what cost."""
