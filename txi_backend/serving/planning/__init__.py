"""The steps of `plan`, each a pure function."""
