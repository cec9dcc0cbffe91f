import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import close_session, constants

from tests.support.models import gguf_file, model_folder, write_json, write_safetensors, write_tokenizer
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.models import hub as hub_module
from txi_backend.serving.models.sources import fetch_step

SMALL = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def repo(hub):
    return model_folder(hub.root / "acme/llm")


def test_inspecting_downloads_no_weights(hub, repo, inspect):
    model = inspect("acme/llm")
    assert (model.source, model.task, model.revision) == ("hub", "text-generation", hub.commit)
    assert model.path == model.root / "snapshots" / hub.commit
    assert model.root.name == "models--acme--llm"
    assert model.sizes["model.safetensors"] == (repo / "model.safetensors").stat().st_size
    assert set(hub.sent) == SMALL - {"tokenizer.json"} | {"model.safetensors"}
    assert (model.stored_dtype, (model.path / "model.safetensors").exists()) == ("F32", False)


def test_a_model_is_described_even_if_its_header_cannot_be_read(hub, repo, inspect):
    hub.on_request = lambda request: setattr(hub, "status", 403 if "safetensors" in request.path else None)
    assert inspect("acme/llm").stored_dtype is None


def test_only_the_needed_files_are_downloaded_and_only_once(hub, fetch):
    repo = model_folder(hub.root / "acme/embedder", "embed")
    write_json(repo / "modules.json", [{"path": "1_Pooling", "type": "Pooling"}, {"path": "2_Dense", "type": "Dense"}])
    write_json(repo / "2_Dense/config.json", {})
    write_safetensors(repo / "2_Dense/model.safetensors", {"linear.weight": np.zeros((4, 32))})
    copies = "pytorch_model.bin tf_model.h5 flax_model.msgpack onnx/model.onnx original/consolidated.00.pth"
    for name in f"{copies} consolidated.safetensors 2_Dense/pytorch_model.bin README.md trainer_state.json".split():
        write_json(repo / name, {})
    progress = []
    model = fetch("acme/embedder", Reporter(progress=lambda *update: progress.append(update)))
    modules = {"modules.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    assert set(hub.sent) == set(model.files) == SMALL - {"generation_config.json"} | modules | {"model.safetensors"}
    assert all((model.path / file).read_bytes() == (repo / file).read_bytes() for file in model.files)
    assert progress[-1][1] == progress[-1][2] > model.sizes["model.safetensors"]
    hub.sent.clear()
    assert fetch("acme/embedder") == model
    assert not hub.sent


def test_the_task_comes_from_the_config_then_the_hub_then_the_files(hub, repo, inspect):
    assert inspect("acme/llm").task == "text-generation"
    hub.tasks["acme/llm"] = "sentence-similarity"
    assert inspect("acme/llm").task == "sentence-similarity"
    assert inspect("acme/llm", task="generate").task == "text-generation"


def test_a_classifier_with_one_label_is_a_reranker_whatever_its_tag(hub, inspect):
    model_folder(hub.root / "acme/ranker", "rerank")
    hub.tasks["acme/ranker"] = "text-classification"
    assert inspect("acme/ranker").task == "text-ranking"


def test_another_task_is_refused_by_name_before_any_download(hub, repo, inspect):
    hub.tasks["acme/llm"] = "text-to-image"
    with pytest.raises(InputError, match="a model for text-to-image"):
        inspect("acme/llm")
    assert not hub.sent


def test_a_misspelt_or_private_repository_says_both(hub, inspect):
    with pytest.raises(InputError, match=r"acme/lmm is not a folder.*spelling.*private, set HF_TOKEN"):
        inspect("acme/lmm")


def test_a_gated_repository_says_how_to_get_in(hub, repo, fetch, monkeypatch):
    hub.gated.add("acme/llm")
    with pytest.raises(InputError, match=r"is gated.*huggingface.co/acme/llm.*set HF_TOKEN"):
        fetch("acme/llm")
    monkeypatch.setenv("HF_TOKEN", "hf_refused")
    with pytest.raises(InputError, match=r"is gated.*your token") as refused:
        fetch("acme/llm")
    assert "hf_refused" not in str(refused.value)
    monkeypatch.setenv("HF_TOKEN", "hf_granted")
    assert (fetch("acme/llm").path / "model.safetensors").exists()


@pytest.mark.parametrize("settings", [{"revision": "v9"}, {"model_kwargs": {"revision": "v9"}}])
def test_a_bad_revision_is_named(repo, inspect, settings):
    with pytest.raises(InputError, match="has no revision 'v9'"):
        inspect("acme/llm", **settings)


@pytest.mark.parametrize("revision", [None, "v1", "a" * 40])
def test_what_was_fetched_is_served_offline(hub, repo, fetch, monkeypatch, revision):
    online = fetch("acme/llm", revision=revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.status = 500
    assert fetch("acme/llm", revision=revision) == online
    with pytest.raises(InputError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        fetch("acme/other")


def test_planning_a_newer_commit_leaves_the_whole_one_for_offline_use(hub, repo, fetch, inspect, monkeypatch):
    fetch("acme/llm")
    hub.commit = "b" * 40
    assert inspect("acme/llm").revision == "b" * 40
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("acme/llm").revision == "a" * 40


def test_an_offline_cache_without_the_weights_says_so(repo, inspect, fetch, monkeypatch):
    inspect("acme/llm")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"no weights.*while online"):
        fetch("acme/llm")


@pytest.mark.parametrize("fault", [{"status": 503}, {"hang_on": "/api/models"}])
def test_an_unreachable_hub_falls_back_on_the_cache_or_fails_in_time(hub, repo, fetch, monkeypatch, fault):
    fetch("acme/llm")
    vars(hub).update(fault)
    monkeypatch.setattr(hub_module, "ANSWER_S", 0.3)
    monkeypatch.setattr(hub_module, "ANSWER_IF_CACHED_S", 0.3)
    assert [notice.code for notice in fetch("acme/llm").warnings] == ["cached_model"]
    with pytest.raises(LaunchError, match="could not be reached for acme/other"):
        fetch("acme/other")


def test_a_stalled_download_ends_whatever_the_librarys_timeout(hub, repo, inspect, fetch, monkeypatch):
    inspect("acme/llm")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(hub_module, "STALL_S", 0.3)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.hang_on = "tokenizer.json"
    with pytest.raises(LaunchError, match="no answer in time"):
        fetch("acme/llm")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("model.safetensors"))


def test_ctrl_c_removes_the_partial_files_of_this_process_only(hub, repo, inspect, monkeypatch):
    blobs = inspect("acme/llm").root / "blobs"
    theirs = blobs / "ab12.0123abcd.incomplete"
    theirs.touch()
    monkeypatch.setattr(hub_module, "_UNWIND_S", 0.05)
    hub.on_request = lambda request: request.command == "GET" and "safetensors" in request.path and hub.closing.wait(60)

    def interrupt(*update):
        if len(list(blobs.glob("*.incomplete"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hub_module.download("acme/llm", hub.commit, {"model.safetensors": 1}, Reporter(progress=interrupt))
    # Older versions of huggingface_hub resume a partial file, so it stays. Its name has only one dot.
    assert list(blobs.glob("*.*.incomplete")) == [theirs]


@pytest.mark.parametrize(
    ("headers", "wait"), [({"RateLimit": '"api";r=0;t=55'}, "55 s"), ({"Retry-After": 7}, "7 s"), ({}, "a few minutes")]
)
def test_a_rate_limit_is_named_with_its_wait(hub, inspect, headers, wait):
    hub.status, hub.status_headers = 429, headers
    with pytest.raises(LaunchError, match=f"rate limit.*Try again in {wait}, or set HF_TOKEN"):
        inspect("acme/llm")


@pytest.mark.parametrize("during", ["/api/models", "model.safetensors"])
def test_a_call_outlives_another_thread_closing_the_shared_client(hub, repo, fetch, during):
    once = [close_session]
    hub.on_request = lambda request: once and during in request.path and once.pop()()
    assert (fetch("acme/llm", no_weights=True).path / "model.safetensors").is_file()
    assert not once


def test_free_space_is_checked_before_downloading(hub, repo, fetch):
    hub.claimed_sizes["model.safetensors"] = 2**60
    with pytest.raises(InputError, match=r"needs 1048576.0 TiB, but .* free.*HF_HUB_CACHE"):
        fetch("acme/llm")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("model.safetensors"))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), RuntimeError("IO: Disk quota exceeded")])
def test_a_disk_that_fills_during_a_download_is_not_a_network_fault(repo, fetch, monkeypatch, error):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(hub_module, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"hub cache: its disk is full.*HF_HUB_CACHE"):
        fetch("acme/llm")


def test_a_new_commit_needs_no_space_for_the_weights_that_it_keeps(hub, repo, fetch, monkeypatch):
    fetch("acme/llm")
    hub.commit = "b" * 40
    nearly_full = shutil.disk_usage(repo)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    assert (fetch("acme/llm").path / "model.safetensors").exists()


def test_blobs_in_the_caches_shared_store_widen_the_mount(repo, fetch, inspect):
    model = fetch("acme/llm")
    blob, store = (model.path / "model.safetensors").resolve(), model.root.parent / "blobs/ab"
    store.mkdir(parents=True)
    shutil.move(blob, store / "ab12")
    blob.symlink_to("../../blobs/ab/ab12")
    for name in ("acme/llm", model.path):
        again = inspect(name)
        assert (again.root, again.linked) == (model.root.parent, ())


def test_a_download_that_will_use_the_shared_store_widens_the_mount(repo, inspect, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False, raising=False)
    assert inspect("acme/llm").root.name == "hub cache"


def test_a_path_into_a_snapshot_mounts_the_repository(repo, fetch):
    cached = fetch("acme/llm")
    model = fetch(cached.path)
    assert (model.source, model.root, model.path, model.linked) == ("folder", cached.root, cached.path, ())
    with pytest.raises(InputError, match="one of the folders in its snapshots"):
        fetch(cached.root)


def test_a_quantization_picks_one_gguf_model_with_all_its_parts(hub, inspect, fetch):
    parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    for index, name in enumerate([*parts, "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]):
        gguf_file(hub.root / "acme/gguf" / name, serial=index)
    with pytest.raises(InputError, match=r"has 2 GGUF models.*acme/gguf:Q8_0"):
        inspect("acme/gguf")
    model = fetch("acme/gguf:q8_0")
    assert (model.weights, model.task) == ("gguf", "text-generation")
    assert model.path.is_file()
    assert model.path.name == "m-Q8_0-00001-of-00002.gguf"
    assert sorted(hub.sent) == parts


def test_a_separate_tokenizer_comes_without_its_model(hub, repo, fetch, tmp_path):
    model = fetch(model_folder(tmp_path / "local"), tokenizer="acme/llm")
    assert set(hub.sent) == set(model.tokenizer.files) == {"tokenizer.json", "tokenizer_config.json"}
    write_tokenizer(hub.root / "acme/words")
    assert (fetch("acme/llm", tokenizer="acme/words").tokenizer.path / "tokenizer.json").exists()


def test_no_weights_reads_only_the_header_and_is_kept_by_revision(hub, repo, inspect, fetch, monkeypatch):
    write_safetensors(repo / "model.safetensors", {"big.weight": np.zeros((1000, 1000))})
    first = fetch("acme/llm", no_weights=True)
    assert (fetch_step(first), fetch_step(inspect("acme/llm"))) == ("random_weights", "download")
    assert (first.path / "model.safetensors").stat().st_size > 4_000_000 > 10 * hub.sent["model.safetensors"]
    hub.sent.clear()
    with monkeypatch.context() as patch:
        for offline in (False, True):
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            again = fetch("acme/llm", no_weights=True)
            assert (again.path, set(again.files)) == (first.path, set(first.files))
    assert set(hub.sent) == {"model.safetensors"}  # Only its header, for the estimate.
    hub.commit = "b" * 40
    assert fetch("acme/llm", no_weights=True).path != first.path


@pytest.mark.parametrize("ranges", [True, False])
def test_a_long_header_is_read_even_from_a_mirror_that_ignores_ranges(hub, repo, fetch, ranges):
    hub.ranges = ranges
    write_safetensors(repo / "model.safetensors", {f"{'long' * 50}.{n}.weight": np.zeros(1) for n in range(1000)})
    copy = fetch("acme/llm", no_weights=True).path / "model.safetensors"
    assert copy.read_bytes().endswith(np.ones(1000, "<f4").tobytes())


@pytest.mark.parametrize("name", ["llama3", "acme/llama3"])
def test_only_a_name_with_an_owner_may_be_private(hub, inspect, name):
    hub.status = 401
    with pytest.raises(InputError) as refusal:
        inspect(name)
    assert ("HF_TOKEN" in str(refusal.value), "OWNER/NAME" in str(refusal.value)) == ("/" in name, "/" not in name)
