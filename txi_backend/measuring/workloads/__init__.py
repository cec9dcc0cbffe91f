"""What each request holds: synthetic prompts, datasets and traces."""
