"""Judges the figures of a stage: whether they are valid, how to read them, and what limits them."""
