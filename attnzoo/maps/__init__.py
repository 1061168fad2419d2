"""Attention maps: record the gates of a model, and draw them."""
