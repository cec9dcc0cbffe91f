"""Where a launch runs: in a container, as a process, or on a cluster."""
