"""Starts the server. The steps that fail soonest come first: flags, packages, the port, the model, a warm-up."""

import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec

from .flags import GENERATION_TASKS, Settings, parse


def main() -> None:
    settings = parse()
    # Until it serves, exit at once: there is no state to save, and an import cannot be interrupted. The handlers
    # are needed because the first process of a container ignores a signal that has no handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    with suppress(ValueError, OSError):  # Each connection is an open file, and the soft limit is often only 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for flag in settings.ignored:
        print(f"Ignoring {flag}: the built-in server has no use for it", flush=True)
    if missing := [name for name in ("torch", "transformers", "starlette", "uvicorn") if not find_spec(name)]:
        sys.exit(f"Error: the built-in server needs {', '.join(missing)}: pip install 'txi-backend[builtin]'")
    try:
        _serve(settings, _bind(settings.hostname, settings.port))
    except Exception as error:
        if os.environ.get("LOG_LEVEL", "").lower() == "debug":
            raise
        kind = "" if type(error) in (ValueError, OSError) else f"{type(error).__name__}: "
        sys.exit(f"Error: {kind}{' '.join(str(error).split())}")


def _bind(hostname: str, port: int) -> socket.socket:
    """Bind the port without listening, so that connections are refused until the model is ready, as in TGI."""
    listener = socket.socket(socket.AF_INET6 if ":" in hostname else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((hostname, port))
    except OSError as error:
        raise OSError(f"could not bind {hostname}:{port}: {error.strerror}; change --hostname or --port") from error
    return listener


def _serve(settings: Settings, listener: socket.socket) -> None:
    print(f"Loading {settings.model_id}", flush=True)
    # By default PyTorch's idle threads spin, which takes cores from the event loop and the benchmark's client.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The imports create millions of permanent objects. Scanning them would slow the start and stall streams.
    gc.disable()
    from . import checkpoint, web

    found = checkpoint.find(settings)
    if found.task in GENERATION_TASKS:
        from . import generator, openai_generation, tgi

        scheduler = generator.Generator(settings, found)
        routes = tgi.routes(scheduler) + openai_generation.routes(scheduler)
    else:
        from . import encoder, tei

        routes = tei.routes(encoder.Encoder(settings, found))
    gc.freeze()
    gc.enable()
    web.serve(routes, settings, listener)


if __name__ == "__main__":
    main()
