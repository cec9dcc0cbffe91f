"""The `txi` command: parse, print, exit codes. Each command imports what it needs when it runs."""

from txi_backend.cli.app import main

__all__ = ["main"]
