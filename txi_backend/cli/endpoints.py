"""`txi up`, `ps`, `logs`, `down`, `forward` and `run`."""

import dataclasses
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from txi_backend.cli.options import SERVER, Given, Json, LogFolder, with_flags
from txi_backend.cli.output import plain, reporting, say, show_error, show_json, show_table
from txi_backend.core.concurrency import map_in_threads
from txi_backend.errors import InputError, LaunchError

if TYPE_CHECKING:
    from txi_backend.serving.instance import Instance
    from txi_backend.serving.lease import Lease

Name = Annotated[str, typer.Argument(help="The endpoint's name, as `txi ps` lists it.")]


@with_flags(*SERVER)
def up(
    given: Given,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Its name. By default, from the model.")
    ] = None,
    ttl: Annotated[str, typer.Option(metavar="TIME", help="Remove it after this long, or never with none.")] = "8h",
    idle_timeout: Annotated[str, typer.Option(metavar="TIME", help="Remove it when unused for this long.")] = "none",
    replace: Annotated[bool, typer.Option("--replace", help="Replace any endpoint of this name.")] = False,
    out: LogFolder = None,
    as_json: Json = False,
) -> None:
    """Start an endpoint: a server that keeps running after this command.

    \b
    Examples:
      txi up MODEL --name chat --ttl 2h
      txi up MODEL --host 0.0.0.0 --port 8000 --idle-timeout 30m
    """
    from txi_backend.api.up import example_command
    from txi_backend.api.up import up as start_endpoint
    from txi_backend.cli.settings import deployed_run
    from txi_backend.config.server import ServerConfig
    from txi_backend.running.ready_server import keeping_log
    from txi_backend.serving.readiness import healthy_replicas
    from txi_backend.serving.state import key_file

    config = deployed_run(given).server
    if not isinstance(config, ServerConfig):
        raise InputError("`url` or `name` in a config means a server that already runs; name a new one with --name")
    ttl_s, idle_s = _time_limit("--ttl", ttl), _time_limit("--idle-timeout", idle_timeout)
    with reporting() as reporter, keeping_log(out) as keep_log:
        ready, new = start_endpoint(config, reporter, name=name, ttl_s=ttl_s, idle_timeout_s=idle_s, replace=replace)
        keep_log(ready)
    assert ready.instance
    server, lease = ready.instance, ready.instance.lease
    url = server.lasting_url(wait_s=30 if new else 0)
    target = dataclasses.replace(ready.target, url=url or "URL")
    key_path = key_file(lease.token) if target.api_key else None
    generated = target.api_key if new and not config.api_key else None
    if as_json:
        row = _row(ready.instance, "running") | {"api_key_file": key_path}
        show_json(row | ({"api_key": generated} if generated else {}), masked=not generated)
        return
    ends = f"ends {_end(lease)}" if _end(lease) else "has no time limit"
    say(f"{lease.name} is {'ready' if new else 'already running'} and {ends}. Remove it with: txi down {lease.name}")
    if (healthy := healthy_replicas(server, 5)) is not None and healthy < lease.replicas:
        say(f"warning: only {healthy} of its {lease.replicas} replicas serve. See `txi logs`, or use --replace.")
    if server.tunnelled:
        if server.address:
            say(f"Inside the cluster it is {server.address}")
        tunnel = (
            "The URL below is a tunnel that ends if this machine restarts; then use" if url != server.address else "Use"
        )
        say(f"{tunnel}: txi forward {lease.name}")
    if url:
        print(url, flush=True)
    if generated:
        typer.echo(f"Its API key, shown only now: {generated}", err=True)
    say(f"Try it:\n  {example_command(target, key_path)}")


def _time_limit(flag: str, text: str) -> float | None:
    from txi_backend.config.base import parse_duration

    seconds = None if text.lower() == "none" else parse_duration(text)
    if seconds is not None and not 0 < seconds < 10 * 365 * 86400:
        raise InputError(f"{flag} must be more than 0 and under ten years; `none` means no limit")
    return seconds


def _row(server: "Instance", state: str) -> dict[str, Any]:
    """An endpoint as `--json` prints it."""
    from txi_backend.serving.readiness import healthy_replicas

    lease, url = server.lease, server.lasting_url()
    expires_at = (
        datetime.fromtimestamp(lease.expires_at, UTC).isoformat(timespec="seconds") if lease.expires_at else None
    )
    row: dict[str, Any] = {"name": lease.name, "url": url, "model": lease.model, "engine": lease.engine}
    row |= {"reason": server.pending_reason()} if state == "pending" else {}
    row |= {"state": state, "replicas": lease.replicas}
    if lease.routing and state != "removed":
        row["healthy_replicas"] = healthy_replicas(server, 5) or 0
    idle_s = lease.terms.idle_timeout_s if lease.terms else None
    return row | {"expires_at": expires_at, "idle_timeout_s": idle_s, "runtime": server.runtime, "user": lease.user}


def _state(row: dict[str, Any]) -> str:
    if "reason" in row:
        return f"pending ({row['reason']})"
    if "healthy_replicas" in row:
        return f"{row['state']} ({row['healthy_replicas']} of {row['replicas']} replicas)"
    return str(row["state"])


def _end(lease: "Lease") -> str | None:
    """When the endpoint will be removed, in words. None if it has no limit."""

    def spelt(time_s: float) -> str:
        minutes, seconds = divmod(max(0, round(time_s)), 60)
        return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{seconds:02}s"

    limits = [f"in {spelt(lease.expires_at - time.time())}"] if lease.expires_at else []
    if lease.terms and lease.terms.idle_timeout_s:
        limits.append(f"when idle for {spelt(lease.terms.idle_timeout_s)}")
    return ", or ".join(limits) or None


def ps(
    all_users: Annotated[bool, typer.Option("--all-users", help="Show other users' containers too.")] = False,
    as_json: Json = False,
) -> None:
    """List your endpoints.

    \b
    Example:
      txi ps --json
    """
    from txi_backend.serving.listing import list_endpoints, state_of

    servers = list_endpoints(all_users=all_users, unreachable=lambda error: say(f"warning: {error}"))
    rows = map_in_threads(lambda server: _row(server, state_of(server, 5)), servers, 16)
    if as_json:
        for row in rows:
            show_json(row)
    elif not rows:
        say("No endpoints. Start one with: txi up MODEL")
    else:
        keys = ["name", "state", "url", "model", "engine", "runtime", *(["user"] if all_users else [])]
        left = [_end(server.lease) for server in servers]
        rows = [row | {"state": _state(row)} for row in rows]
        cells = [[*(row[key] for key in keys), ends] for row, ends in zip(rows, left, strict=True)]
        show_table([*map(str.upper, keys), "ENDS"], cells)


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing until the endpoint ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Print only the last N lines.")] = None,
    as_json: Json = False,
) -> None:
    """Print an endpoint's log, with secrets masked.

    \b
    Example:
      txi logs chat --tail 20 --follow
    """
    from txi_backend.serving.instance import log_lines
    from txi_backend.serving.listing import find_endpoint

    for line in log_lines(find_endpoint(name), tail=tail, follow=follow):
        if as_json:
            show_json({"line": line})
        else:
            print(plain(line), flush=True)


def down(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME...", help="The endpoints to remove.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every server that txi started for you.")] = False,
    as_json: Json = False,
) -> None:
    """Remove endpoints. Open requests get up to two minutes to finish.

    \b
    Examples:
      txi down chat
      txi down --all
    """
    from txi_backend.serving.cleanup.sweep import note_end, remove
    from txi_backend.serving.listing import find_endpoint, list_endpoints

    if bool(names) == everything:
        raise InputError("name the endpoints to remove, or pass --all; `txi ps` lists them")
    errors: list[LaunchError] = []
    servers = list_endpoints(unreachable=errors.append) if everything else list(map(find_endpoint, names or ()))
    for unreachable in errors:
        show_error(str(unreachable))
    if not (stuck := bool(errors)) and not servers:
        say("No endpoints to remove.")
    removed = []
    for server in servers:
        try:
            if server.lease.terms:
                note_end(server, "`txi down` removed it")
                server.drain()
            remove(server)
            removed.append(server)
        except LaunchError as error:
            show_error(str(error))
            stuck = True
    for server in removed:  # Only now, so that a closed pipe cannot stop the removal.
        show_json(_row(server, "removed")) if as_json else say(f"Removed {server.lease.name}")
    raise typer.Exit(LaunchError.exit_code if stuck else 0)


def forward(
    name: Name,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 picks a free one.")] = 0,
) -> None:
    """Open a tunnel to an endpoint on another machine, until Ctrl-C.

    \b
    Example:
      txi forward chat --port 8000
    """
    from txi_backend.serving.listing import find_endpoint

    server = find_endpoint(name)
    if not server.tunnelled:
        raise InputError(f"{name} needs no tunnel; use {server.url}")
    if server.exit():
        raise LaunchError(f"{name} is not running. See `txi logs {name}`.")
    print(server.forward(port), flush=True)
    while server.url and not server.exit():  # Asking for the URL reopens a tunnel that has dropped.
        time.sleep(2)
    say(f"{name} has ended.")


@with_flags(*SERVER)
def run(given: Given, context: typer.Context, out: LogFolder = None, as_json: Json = False) -> None:
    """Run a command with a server that is removed when the command ends.

    Write the command after two dashes. It gets the server's address in TXI_URL and OPENAI_BASE_URL, and txi exits
    with the command's exit code.

    \b
    Example:
      txi run MODEL -- pytest tests/
    """
    from txi_backend.api.up import check_command, run_command
    from txi_backend.cli.settings import deployed_run
    from txi_backend.running.ready_server import connected, keeping_log

    check_command(context.obj)
    config = deployed_run(given).server
    with reporting() as reporter, keeping_log(out) as keep_log, connected(config, reporter) as ready:
        say(f"Ready at {ready.target.url}")
        if as_json and ready.instance:
            show_json(_row(ready.instance, "running") | {"url": ready.target.url})
        code = run_command(context.obj, ready)
        keep_log(ready)
        try:
            ready.check_alive("while the command ran")
        except LaunchError as error:
            show_error(str(error))
    raise typer.Exit(code)
