"""Endpoints that outlive the command that starts them, and the user's command that `txi run` runs against one."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from txi_backend.config.saving import fingerprint
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.concurrency import handled
from txi_backend.core.files import locked
from txi_backend.core.types import Reporter, Target
from txi_backend.errors import InputError, LaunchError
from txi_backend.protocols.requests import Prompt, build_request
from txi_backend.running.ready_server import ReadyServer, connected
from txi_backend.serving.cleanup.sweep import remove
from txi_backend.serving.lease import Lease, Lifetime, check_name, current_user, default_name, has_ended
from txi_backend.serving.lifecycle import preflight
from txi_backend.serving.listing import list_endpoints, state_of
from txi_backend.serving.readiness import activity, wait_until_healthy
from txi_backend.serving.runtimes import traits_of
from txi_backend.serving.runtimes.process_tree import COMMAND_MARK, end_tree
from txi_backend.serving.state import read_key, read_secrets, state_dir, write_private


def up(
    config: ServerConfig,
    reporter: Reporter,
    *,
    name: str | None,
    ttl_s: float | None,
    idle_timeout_s: float | None,
    replace: bool,
) -> tuple[ReadyServer, bool]:
    """Start an endpoint unless the same one already runs. Returns it, and whether this call started it."""
    identity = _identity(config)
    lifetime = Lifetime(
        check_name(name or default_name(config.model_name)), ttl_s, idle_timeout_s, fingerprint(identity)
    )
    with _one_at_a_time(lifetime.name, config.connection_timeout, reporter):
        traits_of(config.runtime).load().register_existing(config, lifetime.name)
        for server in list_endpoints():
            lease = server.lease
            if lease.name != lifetime.name:
                continue
            if replace:
                preflight(config, lifetime, server, reporter)
            elif state_of(server) not in ("exited", "expired") and (server.started or not has_ended(lease.owner)):
                if not (
                    lease.terms and lease.terms.fingerprint == lifetime.fingerprint and _same_secrets(config, lease)
                ):
                    raise InputError(
                        f"the endpoint {lifetime.name} runs {lease.model} with another config. "
                        "Pass --replace to replace it, or choose another --name"
                    )
                if (lease.terms.ttl_s, lease.terms.idle_timeout_s) != (ttl_s, idle_timeout_s):
                    reporter.say("It keeps the time limits that it was started with; --replace starts it again.")
                wait_until_healthy(server, config.connection_timeout, reporter)
                with connected(AttachConfig(name=lifetime.name), reporter) as ready:
                    return ready, False
            server.drain()
            remove(server)
            reporter.say(f"Removed the old {lifetime.name}")
        with connected(config, reporter, lifetime=lifetime) as ready:
            if idle_timeout_s and not activity(ready.target.url, ready.target.api_key)[0]:
                raise InputError(
                    "--idle-timeout needs request counters at /metrics, and this server has none; use --ttl"
                )
            if ready.instance and state_of(ready.instance) == "expired":
                raise InputError("--ttl ran out before the server was ready; it counts from the start, so raise it")
            ready.keep()
            return ready, True


def _identity(config: ServerConfig) -> ServerConfig:
    """The config by which two endpoints are compared: without its timeouts, and with the model's path resolved."""
    same = {key: ServerConfig.model_fields[key].default for key in ("connection_timeout", "first_request_timeout")}
    if isinstance(config.model, str) and os.path.exists(config.model):  # noqa: PTH110 (never raises)
        same["model"] = str(Path(config.model).resolve())
    return config.model_copy(update=same)


def _same_secrets(config: ServerConfig, lease: Lease) -> bool:
    """Whether the endpoint has the config's secrets. They are not in its fingerprint, since labels are public."""
    given = dict(os.environ) | dict(entry.split("=", 1) for entry in config.environment if "=" in entry)
    names = {entry.partition("=")[0] for entry in config.environment}
    same_key = not config.api_key or config.api_key == read_key(lease.token)
    return same_key and all(given.get(name) == old for name, old in read_secrets(lease.token).items() if name in names)


def _one_at_a_time(name: str, timeout_s: float, reporter: Reporter) -> AbstractContextManager[None]:
    """A lock on the name, so that a second `up` waits for the first and then finds its endpoint."""
    folder = state_dir() / "locks"
    write_private(folder / ".made", b"")
    lock = folder / hashlib.sha256(f"{current_user()}/{name}".encode()).hexdigest()[:16]
    label = f"Waiting for another `txi up` of {name}"
    busy = LaunchError(f"another `txi up` is still starting {name}. Wait for it, or choose another --name.")
    return locked(lock, timeout_s, lambda waited_s: reporter.progress(label, waited_s, None), busy)


def example_command(target: Target, key_file: Path | None) -> str:
    """A curl command that sends the endpoint a small request."""
    texts = ("What is a cat?", "A small animal.", "A city.") if target.job == "rerank" else ("Once upon a time",)
    request = build_request(target, Prompt(texts, output_tokens=20))
    words = ["curl", target.url + request.path, "-H", "Content-Type: application/json", "-d", request.body.decode()]
    key = f' -H "Authorization: Bearer $(cat {shlex.quote(str(key_file))})"' if key_file else ""
    return shlex.join(words) + key


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise InputError("give the command after two dashes: txi run MODEL -- COMMAND...")
    if not shutil.which(command[0]):
        raise InputError(f"the command {command[0]!r} is not on PATH or is not executable; check its name")


def run_command(command: Sequence[str], ready: ReadyServer) -> int:
    """Run the command, and return its exit code as a shell would. Signals are passed on to the command."""
    target = ready.target
    env = {"TXI_URL": target.url, "TXI_MODEL": target.model, "OPENAI_BASE_URL": target.url + target.api_root}
    # OpenAI's clients insist on a key, and the user's real one must not go to this server.
    env["OPENAI_API_KEY"] = target.api_key or "unused"
    if target.api_key:
        env["TXI_API_KEY"] = target.api_key
    if ready.instance:
        env[COMMAND_MARK] = ready.instance.lease.token
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not _in_foreground():  # A terminal's Ctrl-C has reached the command already.
            child.send_signal(number)

    with handled(pass_on):
        try:
            child = subprocess.Popen(command, env={**os.environ, **env})
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}; check that it runs by hand") from None
        for number in early:
            child.send_signal(number)
        code = child.wait()
        if ready.instance:  # End its background processes, since their server is about to be removed.
            end_tree(COMMAND_MARK, ready.instance.lease.token)
    return 128 - code if code < 0 else code


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
