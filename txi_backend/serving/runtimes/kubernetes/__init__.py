"""Runs a launch on a Kubernetes cluster. docs/runtimes.md describes the objects."""
