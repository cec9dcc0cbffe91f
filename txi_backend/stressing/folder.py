"""The folder of a stress test: its trial's records, samples, config and log, with stress.json and a page."""

from pathlib import Path

import msgspec

from txi_backend.config.saving import config_yaml
from txi_backend.core.files import write_atomically
from txi_backend.core.secrets import mask_tree
from txi_backend.measuring.reports.stress import write_stress_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.stress_result import STRESS, StressResult
from txi_backend.running.trial import Trial
from txi_backend.stressing.load import at_load
from txi_backend.stressing.rig import Log


def save_stress(folder: Path, result: StressResult, trial: Trial, log: Log) -> None:
    """A test that sent nothing and has no log to read leaves no files, so that the same folder works again."""
    # Its stages overload the server on purpose, so `txi history` and `txi compare` must not take it for a benchmark.
    (folder / files.REPORT).unlink(missing_ok=True)
    result.warnings, result.stages, result.timeline = trial.report.warnings, log.stages, log.timeline.slices
    if trial.is_empty and not result.stages:
        result.folder = None
        for name in files.STORED:
            (folder / name).unlink(missing_ok=True)
        return
    if result.load:
        write_atomically(folder / files.CONFIG, config_yaml(at_load(trial.run, result.load)))
    encoded = msgspec.json.encode(mask_tree(result.to_dict()))
    write_atomically(folder / STRESS, msgspec.json.format(encoded), b"\n")
    if result.folder:
        write_stress_page(result, folder / files.PAGE)
