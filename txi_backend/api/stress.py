"""`stress`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from txi_backend.api.deployment import deployed
from txi_backend.api.serve import LOGGING, Server, as_config
from txi_backend.client.checks import CheckResult, empty_junit, junit_xml
from txi_backend.config.base import parse_duration
from txi_backend.config.loading import sections_of
from txi_backend.config.run import RunConfig
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.deadline import NEVER
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.store.stress_result import STRESS, StressResult
from txi_backend.running.folder import open_folder
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.running.live import LIVE, LiveServer
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.testbed import Servers
from txi_backend.running.variants import Variant, check_variants, expand
from txi_backend.stressing.run import SCENARIOS, run_stress

_LONGEST_SOAK_S = 7 * 86400


def stress(
    server: Server | ServerConfig | str | os.PathLike[str],
    *,
    only: str | Sequence[str] | None = None,
    duration: float | str | None = None,
    slo: str | Sequence[str] = (),
    api_key: str | None = None,
    junit: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> StressResult:
    """Put a server through the scenarios of `txi stress`. It takes what `benchmark` takes; `duration` is the soak's.

    A server from `serve` or at a URL is never signalled, so it skips `drain` and `failover`. Without `out`, nothing
    stays on disk. A failure is returned, with `passed` false; a server that does not start raises `LaunchError`.
    """
    ready = server._ready if isinstance(server, Server) else None
    config = AttachConfig(url=ready.target.url) if ready else as_config(server, api_key)
    limits = {} if slo == () else {"slo": slo if isinstance(slo, str) else list(slo)}
    with with_dataset_file(settings, out) as settings:
        [variant] = expand({"server": config, **sections_of(settings), **limits})
        xml, folder = (None if path is None else Path(path) for path in (junit, out))
        return stress_server(
            variant.run, LOGGING, only=only, duration=duration, junit=xml, out=folder, kept=bool(folder), ready=ready
        )


def stress_server(
    run: RunConfig,
    reporter: Reporter,
    *,
    only: str | Sequence[str] | None,
    duration: float | str | None,
    junit: Path | None,
    out: Path | None,
    source: Path | None = None,
    kept: bool = True,
    ready: ReadyServer | None = None,
    finished: Callable[[StressResult], None] = lambda result: None,
) -> StressResult:
    """Stress the server as `txi up` would deploy it. `source` is the config's file."""
    names, soak_s = _scenarios(only), None if duration is None else _soak_seconds(duration)
    if soak_s and "soak" not in names:
        raise InputError("--duration is the length of the soak; add soak to --only, or drop --duration")
    if out and (out / STRESS).exists():
        raise InputError(f"{out} already holds a stress test; give --out a new folder, or remove that one")
    if junit:
        empty_junit(junit)
    variant = Variant({}, run)
    check_variants([variant])
    variant = replace(variant, run=deployed(run, source))

    def save(result: StressResult) -> None:
        if junit:
            junit.write_text(_junit(run.server.model_name, result), encoding="utf-8")
        finished(result)

    with (
        open_folder(out, run.server.model_name, {"stress": "test"}, kept=kept) as folder,
        Servers(LIVE, LiveServer(ready) if ready else None) as servers,
    ):
        return run_stress(
            variant, servers, folder, NEVER, reporter, only=names, soak_s=soak_s, kept=kept, finished=save
        )


def _scenarios(only: str | Sequence[str] | None) -> Sequence[str]:
    if only is None:
        return SCENARIOS
    given = [only] if isinstance(only, str) else only
    names = [name for text in given for name in str(text).lower().replace(",", " ").split()]
    if (unknown := [name for name in names if name not in SCENARIOS]) or not names:
        what = f"there is no scenario {unknown[0]!r}" if unknown else "--only names no scenario"
        raise InputError(f"{what}; choose from {', '.join(SCENARIOS)}")
    return names


def _soak_seconds(duration: float | str) -> float:
    if not 1 <= (seconds := parse_duration(duration)) <= _LONGEST_SOAK_S:
        raise InputError(f"a soak of {duration} cannot be run; give --duration from 1s to 168h")
    return seconds


def _junit(model: str, result: StressResult) -> str:
    cases = [
        CheckResult(each.name, each.passed, f"{each.evidence} {each.advice or ''}".strip(), each.seconds)
        for each in result.scenarios
    ]
    if not (result.passed or result.failed):  # A reader of JUnit takes a file of skipped tests for a pass.
        cases.append(CheckResult("the test ran", False, result.error or result.summary, 0.0))
    return junit_xml(model, cases, "stress")
