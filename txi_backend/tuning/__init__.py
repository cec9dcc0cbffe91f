"""`txi tune`. `pacing.py` and `proposals.py` decide what to try, and read no clock; `tuner.py` runs the trials."""
