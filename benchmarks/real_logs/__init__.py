"""Checks `txi import` against logs that the real LiteLLM proxy and the real OpenTelemetry SDK wrote."""
