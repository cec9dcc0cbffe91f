"""Ordinary calls to a running server: what it is, what it answers, whether it is sane."""
