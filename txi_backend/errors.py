"""The failures that txi reports. Each message names the cause and the next step; each class has an exit code."""

from typing import Any, Literal

Cause = Literal["setup", "memory", "kv_cache", "busy_gpu", "unknown"]
"""Why a server failed: it cannot run with these settings, it ran out of memory, its KV cache was too small, or
something else used its GPU. Any other failure is `unknown`: it may be an accident, and says nothing of the settings."""


class TxiError(Exception):
    """The base of every error that txi raises on purpose."""

    exit_code = 1
    report: Any = None
    """When `benchmark` raised it, the `Report` of what was measured before the failure."""


class InputError(TxiError, ValueError):
    """A setting, a file or a combination of them cannot work."""

    exit_code = 2


class LaunchError(TxiError, RuntimeError):
    """The server or its runtime did not start, cannot be reached, or died. `log` is the server's masked log."""

    exit_code = 3

    def __init__(self, message: str, *, log: str = "", cause: Cause = "unknown") -> None:
        super().__init__(message)
        self.log, self.cause = log, cause


class RequestError(TxiError, RuntimeError):
    """A running server refused a request or failed to answer it."""
