"""Start-up, in the order that fails soonest: flags, packages, the port, the model, a warm-up. Then serve."""

import gc
import os
import signal
import socket
import sys
from importlib.util import find_spec

from .flags import GENERATION_TASKS, Settings, parse


def main() -> None:
    settings = parse()
    # Nothing here is worth saving, and neither an import nor a forward pass can be interrupted. A handler is
    # needed all the same, since the first process of a container ignores signals that have none.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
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
    """Claim the port without listening: until the model is ready, connections are refused, as TGI's are."""
    listener = socket.socket(socket.AF_INET6 if ":" in hostname else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((hostname, port))
    except OSError as error:
        raise OSError(f"could not bind {hostname}:{port}: {error.strerror}; change --hostname or --port") from error
    return listener


def _serve(settings: Settings, listener: socket.socket) -> None:
    print(f"Loading {settings.model_id}", flush=True)
    # By default PyTorch's idle threads spin, on the cores that the event loop and the benchmark's client need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The imports make millions of objects that live for good; scanning them slows the start and stalls streams.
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
