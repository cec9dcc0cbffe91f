"""`txi import`: describes production traffic from a log or from metrics, and turns it into a workload."""
