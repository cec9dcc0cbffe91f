"""Finds out whether two servers give the same answers."""
