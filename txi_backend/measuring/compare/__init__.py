"""Judges the difference between two results. `compare` is the way in."""

from txi_backend.measuring.compare.changes import Change, Comparison, Difference, compare

__all__ = ["Change", "Comparison", "Difference", "compare"]
