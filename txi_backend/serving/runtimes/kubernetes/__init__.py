"""Runs a launch on a Kubernetes cluster. docs/kubernetes.md describes the objects."""
