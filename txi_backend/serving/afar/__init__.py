"""What a cluster and a remote daemon have in common: the model, the port and the time limit must all travel."""
