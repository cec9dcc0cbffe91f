"""Runs a launch on a Docker daemon that is another machine's. docs/remote.md describes what differs."""
