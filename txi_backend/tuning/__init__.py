"""`txi tune`. `run.py` prepares a tune and `tuner.py` is its loop; docs/development.md leads through the rest."""
