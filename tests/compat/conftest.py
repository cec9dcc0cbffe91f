import pytest

from txi_backend.cli.options import Given
from txi_backend.cli.settings import variants_of

HEAD = "defaults: [benchmark, {scenario: inference}, {launcher: process}, {backend: py-txi}, _self_]\n"


@pytest.fixture
def read(tmp_path):
    """The variants of a config, given as a path or as text, with `--set` assignments."""

    def read(config, *assignments, head=""):
        if isinstance(config, str):
            (tmp_path / "config.yaml").write_text(head + config)
            config = tmp_path / "config.yaml"
        return variants_of(Given(None, config, list(assignments), {}))

    return read


@pytest.fixture
def optimum(read):
    return lambda text, *assignments: read(text, *assignments, head=HEAD)


@pytest.fixture
def samples(shared):
    return shared / "samples" / "optimum-benchmark"


@pytest.fixture
def no_daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
