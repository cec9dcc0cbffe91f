"""Runs the commands of docs/guide.md. The simulator stands in for the engine, whose speed depends on the machine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.simulator.rig import make_rig, path_with_simulator
from tests.support import txi
from tests.support.models import write_tokenizer
from txi_backend.serving.runtimes.process import free_port

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "guide.md").read_text()


def blocks(kind):
    return re.findall(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_import_prints_what_the_guide_shows(tmp_path):
    done = txi("import", ROOT / "examples/spend_logs.csv", "--out", tmp_path / "traffic")
    assert [line for line in blocks("text")[0].splitlines() if line != "..." and line not in done.stdout] == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_guide_runs_from_top_to_bottom(tmp_path):
    write_tokenizer(tmp_path)
    model, *options = make_rig(tmp_path / "rig", tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script, port = "".join(blocks("sh")), free_port()
    for pattern, replacement in {
        r"MODEL=.*": f"MODEL={model}",
        # Two slots keep the load light, and the limits hold on a machine that is busy with other tests.
        r"--budget 15m": f"{' '.join(options)} --set server.max_batch_size=2 --max-launches 1 --budget 80s",
        r"--out tuned": "--out tuned || [ $? = 1 ]",  # So short a tune may leave its SLO unproven.
        r"ttft.p90<1s,tpot.p90<100ms": "ttft.p50<3s,tpot.p50<1s",
        r"--junit": "--rate 2 --only context,cancel,drain --junit",  # tests/stressing has the long scenarios.
        r"--duration 40s": "--duration 10s",
        r"docker compose .* up .*": f"txi up -c tuned/best.yaml --name guide --ttl 10m --port {port}",
        r"docker compose .* down": "txi down guide",
        r":8000": f":{port}",
    }.items():
        script, count = re.subn(pattern, replacement, script)
        assert count, pattern
    profile = json.dumps({"speed": 0.4, "startup_s": 0})
    path = f"{Path(sys.executable).parent}{os.pathsep}{path_with_simulator()}"
    env = os.environ | {"PATH": path, "SIMULATOR_PROFILE": profile, "COLUMNS": "1000"}
    try:
        done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    finally:
        txi("down", "--all")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    for words in (": the default, which holds", "0.823 requests/s needs 1 replica", "Same: ", "SLO met."):
        assert words in done.stdout and words in GUIDE
    # One launch leaves none for the tune's own stress test.
    assert " stress it:" in done.stdout and "Deploy it" not in done.stdout
    assert "Passed: context, cancel, drain." in done.stdout
    assert "support-chat" in yaml.safe_load((tmp_path / "compose.tuned.yaml").read_text())["services"]
