"""Starts that fail and how txi explains them, models that need an overlay, and the end of an idle endpoint."""

import json
import shutil

import pytest

from tests.builtin.servers import download
from tests.conformance.subjects import KEY, NAME, NAMED, for_each, subjects
from tests.support import txi, wait_for
from txi_backend import ServerConfig, benchmark, serve
from txi_backend.api.serve import Server
from txi_backend.core.types import Demand, Reporter
from txi_backend.running.ready_server import connected
from txi_backend.serving import lifecycle
from txi_backend.serving.engines import ENGINES

pytestmark = for_each(subjects(first_job=True))


def only(subject, *engines):
    if subject.engine not in engines:
        pytest.skip(f"only for {' and '.join(engines)}")


def failed(subject, **settings):
    """The likely cause that txi names."""
    # llama.cpp writes its log from a thread that it does not wait for, so on a busy machine the end is often lost.
    for _ in range(12 if subject.engine == "llamacpp" else 1):
        done = subject.run("check", **settings)
        if not ("names no cause" in done.stderr or "log is empty" in done.stderr):
            break
    assert done.returncode == 3, done.stdout + done.stderr
    assert KEY not in done.stderr
    assert subject.stand.servers() == []
    return done.stderr.partition("Likely cause:")[2].partition("Next step:")[0] or done.stderr


def copy_without_weights(subject, folder):
    return shutil.copytree(subject.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def test_an_unknown_flag_is_named(subject):
    cause = failed(subject, engine_args=["--txi-no-such-flag"])
    assert "rejected its arguments" in cause and "--txi-no-such-flag" in cause


def test_weights_that_were_cut_short_are_named(subject, tmp_path):
    if subject.engine == "llamacpp":
        whole, cut = subject.config()["model"], tmp_path / "cut.gguf"
    else:
        whole = subject.folder / "model.safetensors"
        cut = copy_without_weights(subject, tmp_path / "cut") / "model.safetensors"
    with open(whole, "rb") as file:  # noqa: PTH123
        cut.write_bytes(file.read(8 << 20))
    assert "cut short" in failed(subject, model=str(cut if cut.suffix == ".gguf" else cut.parent))


def test_an_unknown_architecture_is_named(subject, tmp_path):
    if subject.engine == "llamacpp":
        from tests.support.models import gguf_file

        model = gguf_file(tmp_path / "odd.gguf", "nonesuch")
    else:
        model = copy_without_weights(subject, tmp_path / "odd")
        (model / "model.safetensors").symlink_to(subject.folder / "model.safetensors")
        config = json.loads((model / "config.json").read_text())
        names = [f"Nonesuch{'ForCausalLM' if subject.job == 'generate' else 'Model'}"]
        (model / "config.json").write_text(json.dumps(config | {"model_type": "nonesuch", "architectures": names}))
    # txi would refuse the model for its pinned image. Named as the user's own, that image gets to try.
    image = lifecycle.planned(ServerConfig(**subject.config())).image
    assert "does not know the model's architecture" in failed(subject, model=str(model), image=image)


def test_too_little_memory_is_named(subject):
    if subject.runtime != "docker":
        pytest.skip("only a container has a memory limit")
    assert "memory" in failed(subject, memory_limit="32m", check_fit=False)


def test_an_idle_endpoint_with_random_weights_goes_away(subject):
    if not ENGINES[subject.engine].counts_requests:
        pytest.skip("this engine has no request counters")
    with subject.up("--idle-timeout", "3s", no_weights=subject.engine != "llamacpp"):
        wait_for(lambda: not subject.stand.servers(), timeout=120)
        wait_for(lambda: NAME not in txi("ps").stdout)  # The watchdog removes the record after the server.
        assert "idle" in txi("logs", NAME).stderr


def test_bin_weights_a_separate_tokenizer_and_a_template_file_load_and_stay_unchanged(subject, tmp_path):
    import torch
    from safetensors.torch import load_file

    if not NAMED or "bin" not in ENGINES[subject.engine].weights:
        pytest.skip("only for a named engine that reads .bin weights")
    words, folder = (
        copy_without_weights(subject, tmp_path / "words"),
        copy_without_weights(subject, tmp_path / "a model"),
    )
    for pattern in ("token*", "vocab*", "merges*", "special*"):
        for path in folder.glob(pattern):
            path.unlink()
    torch.save(load_file(subject.folder / "model.safetensors"), folder / "kept.pt")
    (folder / "pytorch_model.bin").symlink_to(folder / "kept.pt")
    settings = json.loads((words / "tokenizer_config.json").read_text())
    if template := settings.pop("chat_template", None):
        (words / "chat_template.jinja").write_text(template)
        (words / "tokenizer_config.json").write_text(json.dumps(settings))
    before = sorted(tmp_path.rglob("*"))

    config = ServerConfig(**subject.config(model=str(folder), tokenizer=str(words)))
    with connected(config, Reporter(), demand=Demand(1, ignore_eos=True)) as connection:
        server = Server(connection)
        if subject.job == "generate":
            # Left to itself, the model ends this reply after about ten tokens.
            options = {"max_new_tokens": 20, "ignore_eos": subject.engine != "tgi"}
            reply = server.send(server.generation("Say hi", options, chat=True))
            assert (reply.input_tokens, reply.output_tokens) == (32, 20)
            assert "Hello" in reply.text or "Hi" in reply.text
        else:
            assert len(server.encode("Hello")) == 384
    assert sorted(tmp_path.rglob("*")) == before


def test_a_splade_model_is_served_and_measured(subject):
    only(subject, "tei")
    # Any masked language model can be pooled this way.
    folder = download("distilbert/distilbert-base-uncased")
    with serve(ServerConfig(**subject.config(model=str(folder), task="embed", pooling="splade"))) as server:
        assert len(server.encode("Hello")) == 30522
        assert benchmark(server, concurrency=1, requests=2, warmup=0, input_tokens=8, batch_size=1).valid
