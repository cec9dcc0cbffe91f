"""Typed values that serving and measuring share."""
