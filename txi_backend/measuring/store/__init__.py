"""What a run or a tune saves, and how it is read back."""
