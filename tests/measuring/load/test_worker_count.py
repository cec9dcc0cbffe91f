"""Without `workers`, a run has as many as its load needs and the machine can spare."""

import pytest

from tests.support.scripted import Scripted
from txi_backend import benchmark
from txi_backend.config.run import RunConfig
from txi_backend.measuring.load import driver, worker_count
from txi_backend.measuring.load.worker_count import Pace, needed_workers, spare_workers
from txi_backend.measuring.store.records import StageLoad

STREAM = Pace(1.28, 128)


@pytest.mark.parametrize(
    ("stage", "workload", "pace", "too_few", "expected"),
    [
        (StageLoad(256), {}, STREAM, 0, 1),
        (StageLoad(4096), {}, STREAM, 0, 11),
        (StageLoad(256), {}, STREAM, 2, 4),
        (StageLoad(8), {}, Pace(0.0001, 0), 1, 1),
        (StageLoad(rate=5000), {}, Pace(0.01, 0), 0, 3),
        (StageLoad(16, 5000), {}, STREAM, 0, 1),
        (StageLoad(users=10_000), {"think_time": "60s"}, STREAM, 0, 1),
        (StageLoad(users=10_000), {"think_time": "2s"}, STREAM, 0, 10),
    ],
)
def test_the_need_follows_the_load(stage, workload, pace, too_few, expected):
    run = RunConfig(server={"model": "m"}, workload=workload)
    assert needed_workers(stage, run.load, run.workload, None, pace, too_few) == expected


def test_a_containers_quota_bounds_the_spare_cores(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/cpu.max": "400000 100000",
        "sys/fs/cgroup/a/b/cpu.max": "max 100000",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    quota = worker_count._quota
    monkeypatch.setattr(worker_count, "_quota", lambda name: quota(name, tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert spare_workers() == 2


@pytest.mark.parametrize(("given", "used"), [("auto", [1, 2]), (1, [1, 1])])
def test_workers_join_for_the_stage_that_needs_them_and_repeat_no_prompt(monkeypatch, given, used):
    monkeypatch.setattr(driver, "spare_workers", lambda: 2)
    monkeypatch.setattr(worker_count, "_REQUEST_S", 1.0)
    with Scripted() as server:
        report = benchmark(server.url, concurrency=[4, 32], requests=32, output_tokens=2, workers=given)
    assert [(stage.client.workers, stage.requests.ok) for stage in report.stages] == [(count, 32) for count in used]
    assert len({call.body for call in server.calls}) == len(server.calls)
