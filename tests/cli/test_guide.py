"""Runs the commands of docs/guide.md, allowing for a machine that is busy with other tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.builtin.servers import need_pytorch
from tests.support import txi

GUIDE = Path(__file__).parents[2] / "docs" / "guide.md"


@pytest.mark.model
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_guide_runs_from_top_to_bottom(tmp_path):
    need_pytorch()
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    # The later steps need a winner, whatever the machine's speed.
    script, limits = re.subn(r"latency\.p90<\w+", "latency.p90<3s", script)
    assert limits == 1
    # A run may still miss its SLO, be too short to prove it, or be slower than the baseline. Each exits with 1.
    script = re.sub(r"^(txi (tune|bench|compare) .*)", r"\1 || [ $? = 1 ]", script, flags=re.MULTILINE)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    try:
        done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    finally:
        txi("down", "--all")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    assert "Deploy it" in done.stdout and "tonight" in (tmp_path / "history.html").read_text()
    assert yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]
