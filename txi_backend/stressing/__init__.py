"""`txi stress`: scenarios that break servers in production, each with its judgement. Start at `run.py`."""
