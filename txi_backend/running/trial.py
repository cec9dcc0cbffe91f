"""One variant's report and run folder. Only this class changes the report, and it keeps the folder current."""

import gc
import os
import platform
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import txi_backend
from txi_backend.config.run import RunConfig
from txi_backend.config.saving import config_yaml, fingerprint, stored
from txi_backend.core.files import write_atomically
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring import search, summary
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.figures.lengths import workload_facts
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.reports.html import write_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Report, ServerFacts, Stage
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.variants import Variant

_JOB_FACTS = {"job": "SLURM_JOB_ID", "node": "SLURMD_NODENAME"}
_ENDINGS = {"run_stopped", *search.WARNINGS}
_attempts = count()


class Trial:
    """The run of one variant. Nothing is written until a method says so."""

    def __init__(self, variant: Variant, folder: Path, earlier: Report | None = None, *, kept: bool = True) -> None:
        """`earlier` is the report of the attempt that this one resumes. `kept` is false for a temporary folder."""
        self.variant, self.run, self.folder = variant, variant.run, folder
        self.error: TxiError | None = None
        self.steer: Callable[[RunConfig, Driver], Iterator[search.Step]] | None = None
        """If set, this chooses the stages in place of the config."""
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
        self.report.folder = str(folder) if kept else None
        self._resumed, self._ended = bool(earlier), self.report.complete

    @property
    def has_result(self) -> bool:
        """Whether the trial has ended, with something to show."""
        return self._ended and not self.is_empty

    @property
    def is_empty(self) -> bool:
        """Whether this is a new single run with no record, and no crash to read about. Its files are not kept."""
        crashed = isinstance(self.error, LaunchError) and self.error.log
        worth_keeping = self.variant.settings or self._resumed or self.report.stages or crashed
        return not (worth_keeping or files.has_records(self.folder))

    @property
    def saved_seed(self) -> int | None:
        """The seed of the finished stages. A resume keeps it, so that the saved config still repeats the whole run."""
        return (self.report.config.get("workload") or {}).get("seed") if self.report.stages else None

    @property
    def prompts_used(self) -> int:
        """How many prompts the finished stages took. For stages stored without that count, their requests tell."""
        if not (stages := self.report.stages):
            return 0
        if self.run.workload.turns:
            return max(stage.client.prompts_used for stage in stages)
        sent = sum(stage.requests.ended + stage.requests.cancelled for stage in stages)
        return max(stages[-1].client.prompts_used, sent + (self.run.load.warmup or 1))

    @contextmanager
    def attempt(self, log: Callable[[], Iterable[str]]) -> Iterator[None]:
        """Wrap the measuring. A `TxiError` becomes `error`, and the report and the server's log are always saved."""
        self._start_clock()
        self.report.host = _host_facts()  # In a batch job, this is not the machine that made the trial.
        if next(_attempts):  # Earlier ones left tokenizers in cycles, which gc.freeze hides from routine collections.
            gc.collect()
        try:
            self._drop_unfinished_stage()
            yield
        except TxiError as error:
            self.error = error
            traceback.clear_frames(error.__traceback__)  # Otherwise the error would keep the workload in memory.
        finally:
            self._finish(log())

    def fail(self, error: TxiError) -> None:
        """Save a trial whose server never came up."""
        self.error = error
        self._start_clock()
        if not (self.folder / files.CONFIG).exists():  # An earlier attempt's config also holds the seed that it drew.
            write_atomically(self.folder / files.CONFIG, config_yaml(self.run))
        self._finish(error.log.splitlines() if isinstance(error, LaunchError) else ())

    def adopt(self, copy: "Trial") -> None:
        """Take over the state of this trial's copy, which ran in a batch job."""
        vars(self).update(vars(copy) | {"variant": self.variant})

    def set_server(self, server: ReadyServer) -> None:
        self.report.server, self.report.startup_s = server.facts, server.startup

    def begin(self, run: RunConfig, warnings: Iterable[Notice]) -> None:
        """Save the config as it will be run, and the warnings that are known before any load."""
        # What an earlier attempt found still holds for its stages, but how it ended does not.
        earlier = [notice for notice in self.report.warnings if self.report.stages and notice.code not in _ENDINGS]
        self.report.warnings = list(dict.fromkeys([*self.variant.notices, *earlier, *warnings]))
        self.report.config = stored(run, defaults=True)
        write_atomically(self.folder / files.CONFIG, config_yaml(run))
        files.save_report(self.folder, self.report)
        summary.pool_repeats(self.report, run, self.folder / files.RECORDS, self.report.by_load())

    def add_stage(self, run: RunConfig, stage: Stage, samples: list[Sample], *, cut_short: bool) -> None:
        """Save a stage. One that was cut short is invalid, and a resume measures it again."""
        if cut_short:
            stage.valid = False
            stage.warnings.append(CUT_SHORT)
        summary.add_stage(self.report, run, self.folder, stage, samples)

    def give_up_last_stage(self) -> None:
        """Mark the last stage so that a resume measures it again."""
        self.report.stages[-1].warnings.append(CUT_SHORT)

    def warn(self, *notices: Notice) -> None:
        self.report.warnings += [notice for notice in notices if notice not in self.report.warnings]

    def complete(self, run: RunConfig) -> None:
        """Note that every stage has run, and take a search's answer."""
        if run.load.search:
            self.report.capacity, warning = search.answer(self.report, run)
            self.report.capacity_below = search.lowest_miss(self.report, run)
            self.warn(*filter(None, [warning]))
        self.report.complete = True

    def _start_clock(self) -> None:
        if self.variant.settings and not self.report.stages:  # It has waited for the variants before it.
            self.report.started_at = _now()

    def _drop_unfinished_stage(self) -> None:
        """Remove an earlier attempt's unfinished stage, now that a server is there to measure it again."""
        report = self.report
        report.pooled = []
        report.stages = list(takewhile(lambda s: all(w.code != CUT_SHORT.code for w in s.warnings), report.stages))
        files.save_report(self.folder, report)
        (self.folder / files.PAGE).unlink(missing_ok=True)
        for name in (files.RECORDS, files.SAMPLES, *([files.OUTPUTS] if self.run.workload.save_outputs else [])):
            files.drop_stages(self.folder / name, len(report.stages))

    def _finish(self, log: Iterable[str]) -> None:
        report, folder, self._ended = self.report, self.folder, True
        report.error = mask(str(self.error)) if self.error else None
        report.workload = workload_facts(files.read_records(folder / files.RECORDS))
        summary.judge(report, self.run)
        files.save_report(folder, report)
        (folder / files.SAMPLES).touch()
        with (folder / files.LOG).open("a", encoding="utf-8") as file, suppress(LaunchError):
            file.writelines(f"{line}\n" for line in log)
        if report.folder:
            write_page([folder], folder / files.PAGE, in_matrix=bool(report.variant))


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
