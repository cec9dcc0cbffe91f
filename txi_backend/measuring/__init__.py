"""From a URL to records, figures and reports."""
