"""A trial is the run of one variant: its report, and the run folder that is kept current with it."""

import gc
import os
import platform
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import txi_backend
from txi_backend.config.run import RunConfig
from txi_backend.config.saving import config_yaml, fingerprint, stored
from txi_backend.core.files import write_atomically
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice
from txi_backend.core.warning_table import Subject
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring import summary
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.figures.lengths import workload_facts
from txi_backend.measuring.levels import is_cut_short
from txi_backend.measuring.reports.html import write_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.results import Report, ServerFacts, Sizing, Stage, Startup
from txi_backend.running.variants import Variant

_JOB_FACTS = {"job": "SLURM_JOB_ID", "node": "SLURMD_NODENAME"}
_attempts = count()


class Trial:
    """Nothing is written until `run_trial` gets it, and nothing at all if it has no folder. It can be pickled."""

    def __init__(
        self, variant: Variant, folder: Path | None, earlier: Report | None = None, *, kept: bool = True
    ) -> None:
        """`earlier` is the report of the attempt that this one resumes. `kept` is false for a temporary folder."""
        self.variant, self.run, self.folder = variant, variant.run, folder
        self.error: TxiError | None = None
        self.stopped = False
        """Whether its deadline ended it."""
        self.burst_error: str | None = None
        """How a request failed in the burst after its stages, if one did."""
        self.report = Report(
            config=stored(self.run, defaults=True),
            host=_host_facts(),
            server=ServerFacts(model=self.run.server.model_name),
            variant=dict(variant.settings),
            fingerprint=fingerprint(self.run),
            started_at=_now(),
            seed_drawn=self.run.workload.seed is None,
            warnings=list(variant.notices),
            label=self.run.label,
        )
        if earlier and earlier.complete:
            self.report = earlier
        elif earlier:  # These stay in the report if the server does not come up this time.
            for name in ("stages", "server", "startup_s", "config", "warnings", "started_at"):
                setattr(self.report, name, getattr(earlier, name))
        self.report.folder = str(folder) if kept and folder else None
        self._resumed, self._ended = bool(earlier), self.report.complete
        self._logged = 0
        """How many lines of its server's log are saved."""

    @property
    def has_result(self) -> bool:
        """Whether the trial has ended, with something to show."""
        return self._ended and not self.is_empty

    @property
    def is_empty(self) -> bool:
        """Whether this is a new single run with no record, and no crash to read about. Its files are not kept."""
        crashed = isinstance(self.error, LaunchError) and self.error.log
        worth_keeping = self.variant.settings or self._resumed or self.report.stages or crashed
        return not (worth_keeping or (self.folder and files.has_records(self.folder)))

    @property
    def saved_seed(self) -> int | None:
        """The seed of the finished stages. A resume keeps it, so that the saved config still repeats the whole run."""
        return (self.report.config.get("workload") or {}).get("seed") if self.report.stages else None

    @property
    def prompts_used(self) -> int:
        """How many prompts the finished stages took."""
        return max((stage.client.prompts_used for stage in self.report.stages), default=0)

    @contextmanager
    def attempt(self, facts: ServerFacts, startup: Startup, log: Callable[[], Iterable[str]]) -> Iterator[None]:
        """Wrap the measuring. A `TxiError` becomes `error`, and the report and the server's log are always saved."""
        self._start_clock()
        if startup != self.report.startup_s:
            self._logged = 0
        self.report.server, self.report.startup_s, self.report.complete = facts, startup, False
        if self.folder:
            self.report.host = _host_facts()  # In a batch job, this is not the machine that made the trial.
            if next(_attempts):  # Earlier ones left tokenizers in cycles, which gc.freeze hides from collections.
                gc.collect()
        try:
            yield
        except TxiError as error:
            self.error = error
            traceback.clear_frames(error.__traceback__)  # Otherwise the error would keep the workload in memory.
        finally:
            self._finish(log())

    def fail(self, error: TxiError) -> None:
        """Save a trial whose server never came up."""
        self.error, self.report.complete, self._logged = error, False, 0
        self._start_clock()
        # An earlier attempt's config also holds the seed that it drew.
        if self.folder and not (self.folder / files.CONFIG).exists():
            write_atomically(self.folder / files.CONFIG, config_yaml(self.run))
        self._finish(error.log.splitlines() if isinstance(error, LaunchError) else ())

    def adopt(self, copy: "Trial") -> None:
        """Take over the state of this trial's copy, which ran in another process."""
        vars(self).update(vars(copy) | {"variant": self.variant})

    def drop_unfinished_stage(self) -> None:
        """Remove an earlier attempt's unfinished stage, now that a server is there to measure it again."""
        report = self.report
        whole = list(takewhile(lambda stage: not is_cut_short(stage), report.stages))
        dropped = {stage.load for stage in report.stages[len(whole) :]}
        report.stages, report.pooled = whole, [stage for stage in report.pooled if stage.load not in dropped]
        report.capacity = report.capacity_below = report.sizing = None
        if self.folder:
            files.save_report(self.folder, report)
            (self.folder / files.PAGE).unlink(missing_ok=True)
            for name in (files.RECORDS, files.SAMPLES, *([files.OUTPUTS] if self.run.workload.save_outputs else [])):
                files.drop_stages(self.folder / name, len(whole))

    def begin(self, run: RunConfig, warnings: Iterable[Notice]) -> None:
        """Save the config as it will be run, and the warnings that are known before any load."""
        # What an earlier attempt found still holds for its stages, but how it ended does not.
        found = self.report.warnings if self.report.stages else []
        earlier = [notice for notice in found if notice.subject is not Subject.SEARCH and notice.code != "run_stopped"]
        self.report.warnings = list(dict.fromkeys([*self.variant.notices, *earlier, *warnings]))
        self.report.config = stored(run, defaults=True)
        if self.folder:
            write_atomically(self.folder / files.CONFIG, config_yaml(run))
            files.save_report(self.folder, self.report)

    def give_up(self, why: Notice) -> None:
        """End the run early. A resume measures its last stage again."""
        self.report.stages[-1].warnings.append(CUT_SHORT)
        self.warn(why)

    def save_sizing(self, sizing: Sizing) -> None:
        self.report.sizing = sizing
        if self.folder:
            files.save_report(self.folder, self.report)
            self._write_page(self.folder)

    def warn(self, *notices: Notice) -> None:
        self.report.warnings += [notice for notice in notices if notice not in self.report.warnings]

    def _start_clock(self) -> None:
        if self.variant.settings and not self.report.stages:  # It has waited for the variants before it.
            self.report.started_at = _now()

    def _finish(self, log: Iterable[str]) -> None:
        report, folder, self._ended = self.report, self.folder, True
        report.error = mask(str(self.error)) if self.error else None
        summary.judge(report, self.run)
        if not folder:
            return
        report.workload = workload_facts(files.read_records(folder / files.RECORDS))
        files.save_report(folder, report)
        (folder / files.SAMPLES).touch()
        with (folder / files.LOG).open("a", encoding="utf-8") as file, suppress(LaunchError):
            for line in islice(log, self._logged, None):
                file.write(f"{line}\n")
                self._logged += 1
        self._write_page(folder)

    def _write_page(self, folder: Path) -> None:
        if self.report.folder:
            write_page([folder], folder / files.PAGE, in_matrix=bool(self.report.variant))


def mark_cut_short(stage: Stage) -> None:
    """A stage that was cut short is invalid, and a resume measures it again."""
    stage.valid = False
    stage.warnings.append(CUT_SHORT)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _host_facts() -> dict[str, Any]:
    cpu = None
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return {
        "txi": txi_backend.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        **{key: os.environ[name] for key, name in _JOB_FACTS.items() if name in os.environ},
    }
