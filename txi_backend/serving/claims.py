"""Keeps two launches from picking the same idle GPU, although neither has put anything on it yet.

A claim is a name in Linux's abstract socket namespace: any user can take it, only one at a time, and it ends with
its holder. It lasts until a container's label, or the server's own process, takes over.
"""

import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from txi_backend.serving.launch import Launch


def claim(name: str, stack: ExitStack) -> socket.socket | None:
    """None when someone else holds the name. On other systems than Linux, nobody does."""
    holder = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        if sys.platform == "linux":
            holder.bind(f"\0txi {name}"[:100])
    except OSError:
        return None
    return holder


@contextmanager
def claiming(
    plan: Callable[[frozenset[str]], Launch], in_use: Callable[[], frozenset[str]]
) -> Iterator[tuple[Launch, list[int]]]:
    """Plans again until the chosen GPUs are ours, or were asked for by name. Gives the claims' descriptors too."""
    with ExitStack() as stack:
        held: dict[str, socket.socket] = {}
        taken: frozenset[str] = frozenset()
        while True:
            launch = plan(taken)
            wanted = {gpu.key for gpu in launch.placement.gpus} - taken
            for key in sorted(wanted - held.keys()):
                if won := claim(f"gpu {key}", stack):
                    held[key] = won
            lost = wanted - held.keys()
            # Only now: a launch that has just let go of its claim has a container by this time.
            lost |= wanted & in_use() if wanted else set()
            if not lost:
                break
            taken |= lost
        for key in held.keys() - {gpu.key for gpu in launch.placement.gpus}:
            held.pop(key).close()
        yield launch, [won.fileno() for won in held.values()]
