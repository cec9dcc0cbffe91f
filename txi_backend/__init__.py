"""Launch an inference server on the GPU you meant, benchmark it, and leave nothing running.

The names in `__all__`, `txi_backend.compat.py_txi` and the pytest fixtures are public. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from txi_backend.errors import InputError, LaunchError, RequestError, TxiError

if TYPE_CHECKING:
    from txi_backend.api.benchmark import benchmark, benchmark_matrix
    from txi_backend.api.importing import import_traffic
    from txi_backend.api.report import Report, load_report, load_reports
    from txi_backend.api.serve import Server, serve
    from txi_backend.api.stress import stress
    from txi_backend.api.tune import tune
    from txi_backend.api.verify import verify
    from txi_backend.compat.config import PyTXIConfig
    from txi_backend.config.server import ServerConfig

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "LaunchError",
    "PyTXIConfig",
    "Report",
    "RequestError",
    "Server",
    "ServerConfig",
    "TxiError",
    "benchmark",
    "benchmark_matrix",
    "import_traffic",
    "load_report",
    "load_reports",
    "serve",
    "stress",
    "tune",
    "verify",
]

_HOMES = {
    "PyTXIConfig": "compat.config",
    "Report": "api.report",
    "Server": "api.serve",
    "ServerConfig": "config.server",
    "benchmark": "api.benchmark",
    "benchmark_matrix": "api.benchmark",
    "import_traffic": "api.importing",
    "load_report": "api.report",
    "load_reports": "api.report",
    "serve": "api.serve",
    "stress": "api.stress",
    "tune": "api.tune",
    "verify": "api.verify",
}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Load each name on first use, so that importing the package costs nothing."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
