"""Add blocks to a model that is already built."""
