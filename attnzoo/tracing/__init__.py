"""Run a model for its shapes alone, without touching it. Injection and profiling both build on this."""
