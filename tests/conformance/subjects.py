"""The servers under test. docs/development.md says how to name one; with none named, those that need no container."""

import hashlib
import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.builtin.servers import download, need_pytorch
from tests.support import EMBEDDER, GENERATOR, RERANKER, need, txi
from tests.support.engines import Stand
from txi_backend.serving.engines import ENGINES

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROBERTA_CLASSIFIER = "cross-encoder/nli-MiniLM2-L6-H768"
MODELS = {"generate": GENERATOR, "embed": EMBEDDER, "rerank": RERANKER, "classify": CLASSIFIER}
KEY = "sesame-conformance-1234"
NAME = "conformance"
START_S = 1800
"""Allows for the pull of an official image."""

NAMED = os.environ.get("TXI_CONFORMANCE_ENGINE") or None
_IMAGE = os.environ.get("TXI_CONFORMANCE_IMAGE") or None
_RUNTIME = os.environ.get("TXI_CONFORMANCE_RUNTIME") or None
_GGUF_CACHE = Path(__file__).parents[2] / ".pytest_cache" / "gguf"


@dataclass(frozen=True)
class Subject:
    engine: str
    job: str

    def __str__(self):
        return f"{self.engine}-{self.job}"

    @property
    def runtime(self):
        return (_RUNTIME or ("docker" if _IMAGE or NAMED != "builtin" else "process")) if NAMED else "process"

    @property
    def dialect(self):
        return ENGINES[self.engine].jobs[self.job]

    @property
    def key(self):
        return None if self.engine == "trtllm" else KEY

    @property
    def model(self):
        # vLLM does not list DistilBERT, and its fallback to Transformers fails on it.
        return ROBERTA_CLASSIFIER if (self.engine, self.job) == ("vllm", "classify") else MODELS[self.job]

    @property
    def folder(self):
        return download(self.model)

    def config(self, **settings):
        """Skips the test where the engine cannot run."""
        need_pytorch()
        program = ENGINES[self.engine].program[0]
        if self.runtime == "process" and not shutil.which(program):
            pytest.fail(f"{program} is not on PATH") if NAMED else need(False, f"{program} is not on PATH")
        usual = {"engine": self.engine, "runtime": self.runtime, "image": _IMAGE, "api_key": self.key}
        usual["model"] = self.model
        if self.engine == "llamacpp":
            usual |= {"model": str(_gguf(self.folder, self.job)), "tokenizer": MODELS[self.job]}
        # Threads that wait for each other crawl when other tests hold the cores.
        if self.engine in ("builtin", "llamacpp"):
            usual["environment"] = ["OMP_NUM_THREADS=1", "LLAMA_ARG_THREADS=1"]
        if self.job == "generate":  # The warm-up of some engines grows with these.
            usual |= {"max_total_tokens": 128, "max_batch_tokens": 128}
        if self.engine == "vllm" and self.runtime == "process":  # Otherwise each start compiles for minutes on a CPU.
            usual["cuda_graphs"] = "0"
        if (self.engine, self.job) == ("sglang", "embed"):  # It cannot pool by the mean, as this model asks.
            usual["pooling"] = "cls"
        if self.model == ROBERTA_CLASSIFIER:  # The Hub files it under zero-shot classification.
            usual["task"] = "classify"
        if self.model == CLASSIFIER:  # It was published without a tokenizer.json; the vocabulary is the same.
            usual["tokenizer"] = EMBEDDER
        return {name: value for name, value in (usual | settings).items() if value is not None}

    def run(self, command, *args, **settings):
        """A txi command that launches this server."""
        config = self.config(**settings)
        words = [f"--set=server.{name}={v if isinstance(v, str) else json.dumps(v)}" for name, v in config.items()]
        return txi(command, *words, *args, timeout=START_S)

    @contextmanager
    def up(self, *args, **settings):
        """Gives the endpoint's row. At the end, `txi down` must leave nothing."""
        try:
            done = self.run("up", "--name", NAME, "--ttl", "1h", "--json", *args, **settings)
            assert done.returncode == 0, done.stderr
            yield json.loads(done.stdout)
        finally:
            txi("down", "--all")
        assert self.stand.servers() == []

    @property
    def stand(self):
        """Finds this test's containers and processes without txi's help."""
        return Stand(self.runtime, None, os.environ["TXI_USER"], client=_docker() if self.runtime == "docker" else None)


def subjects(*, first_job=False):
    if NAMED and NAMED not in ENGINES:
        raise pytest.UsageError(f"there is no engine {NAMED}; name one of {', '.join(ENGINES)}")
    return [
        Subject(engine, job)
        for engine in ([NAMED] if NAMED else ["builtin", "llamacpp"])
        for job in list(ENGINES[engine].jobs)[: 1 if first_job else None]
        if NAMED or job != "classify"  # It is slow to load, and takes the reranker's path through the built-in server.
    ]


def for_each(chosen):
    """Marks for a module. Its tests run in turn on each subject, so that only one server holds the GPU."""
    return [
        pytest.mark.parametrize("subject", chosen, ids=str, scope="module"),
        pytest.mark.model,
        pytest.mark.timeout(2 * START_S if NAMED else 300),
    ]


@cache
def _docker():
    import docker

    return docker.from_env()


def _gguf(folder, job):
    from tests.conformance import to_gguf

    recipe = hashlib.sha256(Path(to_gguf.__file__).read_bytes() + folder.name.encode()).hexdigest()[:8]
    target = _GGUF_CACHE / f"{job}-{recipe}.gguf"
    if not target.exists():
        _GGUF_CACHE.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        to_gguf.convert(folder, partial, job)
        partial.replace(target)
    return target
