import json
import os
import subprocess
import sys

import pytest

from tests.support import TXI
from tests.support.models import model_folder

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("no_daemon")]

SCRIPT = """
import sys
import numpy as np
from txi_backend.compat.py_txi import TEI, TGI, TEIConfig, TGIConfig

llm = TGI(config=TGIConfig(model_id=sys.argv[1]))
prompts = ["Hello there, how is the weather", "1, 2", "zzz"]
replies = llm.generate(prompts, max_new_tokens=6)
assert replies == [llm.generate(prompt, max_new_tokens=6) for prompt in prompts] and len(set(replies)) > 1, replies
llm.close()

embed = TEI(config=TEIConfig(model_id=sys.argv[2]))
vectors = embed.encode(prompts)
assert isinstance(vectors, list) and np.allclose(vectors[1], embed.encode(prompts[1]), atol=1e-4)
embed.close()
print(vectors[0].shape, vectors[0].dtype)
"""


def test_a_py_txi_script_runs_with_one_import_changed(tmp_path):
    models = [model_folder(tmp_path / job, job) for job in ("generate", "embed")]
    environment = os.environ | {"TXI_ENGINE": "builtin"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, *models], env=environment, capture_output=True, text=True)
    assert done.stdout == "(1, 32) float32\n", done.stderr


@pytest.mark.timeout(900)
def test_the_cpu_sample_runs_with_only_the_engine_added(samples, tmp_path):
    config = samples / "tests/cpu_inference_py_txi_gpt2.yaml"
    done = subprocess.run(
        [*TXI, "bench", "-c", config, "--engine", "builtin"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("txi-runs/*/*/report.json"))]
    assert [report["config"]["server"]["no_weights"] for report in reports] == [True, False]
    for report in reports:
        [stage] = report["stages"]
        assert stage["duration_s"] >= 1
        assert stage["tokens"]["output"] == 16 * stage["requests"]["ok"] > 0
        assert [warning["code"] for warning in report["warnings"]].count("ignored_setting") == 1
