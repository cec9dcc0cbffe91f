"""The run folder, and every way to show it: terminal, page and exports."""
