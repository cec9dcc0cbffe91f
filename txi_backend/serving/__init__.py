"""From a config to a running server, and back to nothing."""
