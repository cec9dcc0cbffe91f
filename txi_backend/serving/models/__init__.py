"""Where a model comes from, what it is, and whether it fits."""
