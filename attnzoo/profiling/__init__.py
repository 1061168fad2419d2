"""Count what a model costs, and time it."""
