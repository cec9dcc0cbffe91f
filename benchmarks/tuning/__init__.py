"""How good is `txi tune`? Runs it in simulated time on a table of other people's figures."""
