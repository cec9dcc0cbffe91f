import subprocess
import sys

CONFTEST = """
import contextlib, pytest, txi_backend

@contextlib.contextmanager
def serve(config):
    print(f"\\nEVENT +{config}")
    yield config
    print(f"\\nEVENT -{config}")

txi_backend.serve = serve

@pytest.fixture(scope="session")
def client(txi_server):
    return txi_server
"""
OVERRIDE = "@pytest.fixture({})\ndef txi_config({}): return {}\n"
MODULES = [
    ("", "client", "'base'"),
    (OVERRIDE.format("scope='session'", "", "'second'"), "client", "'second'"),
    ("", "client", "'base'"),
    (OVERRIDE.format("scope='session'", "txi_config", "txi_config + '2'"), "client", "'base2'"),
    (OVERRIDE.format("scope='module'", "", "'module'"), "txi_server", "'module'"),
    (OVERRIDE.format("", "", "'each'"), "txi_server", "'each'"),
    ("", "client", "'base'"),
    (OVERRIDE.format("scope='module', params='xy'", "request", "request.param"), "txi_server", "txi_config"),
]


def test_each_config_gets_its_own_server_and_one_runs_at_a_time(tmp_path, monkeypatch):
    monkeypatch.delenv("TXI_URL", raising=False)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    for number, (override, fixture, expected) in enumerate(MODULES):
        asked = f"{fixture}, txi_config" if expected == "txi_config" else fixture
        tests = "".join(f"def test_{name}({asked}): assert {fixture} == {expected}\n" for name in "ab")
        (tmp_path / f"test_{number}.py").write_text(f"import pytest\n{override}{tests}")
    command = [sys.executable, "-m", "pytest", "-qs", "--txi-model", "base"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "18 passed" in done.stdout, done.stdout
    launched = ["base", "second", "base", "base2", "module", "each", "base", "x", "y"]
    events = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("EVENT")]
    assert events == [sign + name for name in launched for sign in "+-"]
