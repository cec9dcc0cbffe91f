"""Opens runtimes by name, loading each one's library only when it is used."""

from txi_backend.serving.runtimes.base import Runtime


def open_runtime(name: str) -> Runtime | None:
    """None when nothing answers there."""
    if name == "process":
        from txi_backend.serving.runtimes.process import ProcessRuntime

        return ProcessRuntime()
    from txi_backend.serving.runtimes.daemon import connect
    from txi_backend.serving.runtimes.docker import DockerRuntime

    client = connect()
    return DockerRuntime(client) if client else None
