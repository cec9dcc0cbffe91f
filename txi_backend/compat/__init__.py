"""Other tools' configs and classes, in txi's terms."""
