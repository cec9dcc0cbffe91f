"""Runs trials: expands a config into variants, gets each one a server, measures it, and saves its report."""
