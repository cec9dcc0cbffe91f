"""Joins serving and measuring."""
