"""GPUs: which the host has, which a launch takes, and what they read under load."""
