"""The smoke test behind `txi check`."""

from collections.abc import Callable
from pathlib import Path

from txi_backend.client.calls import Client
from txi_backend.client.checks import CheckResult, empty_junit, junit_xml, run_checks
from txi_backend.config.run import RunConfig
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.running.ready_server import connected, keeping_log


def check_server(
    run: RunConfig,
    reporter: Reporter,
    checked: Callable[[str, list[CheckResult]], None],
    *,
    junit: Path | None,
    out: Path | None,
) -> bool:
    """Whether the server passes every check. `checked` gets the model's name and the results, even if it then dies."""
    results = []
    if junit:
        empty_junit(junit)
    try:
        with keeping_log(out) as keep_log, connected(run.server, reporter, headers=run.workload.headers) as server:
            results = run_checks(
                Client(server.target, run.load.request_timeout), semantic=not server.has_random_weights
            )
            keep_log(server)
            checked(server.facts.model or run.server.model_name, results)
            server.check_alive("during the checks")
    except TxiError as error:
        results.append(CheckResult("server is up", False, mask(str(error)), 0.0))
        raise
    finally:
        if junit and results:
            junit.write_text(junit_xml(run.server.model_name, results), encoding="utf-8")
    return all(result.passed for result in results)
