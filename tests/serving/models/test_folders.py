import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import CONFIGS, gguf_file, model_folder, write_json, write_tokenizer
from txi_backend.errors import InputError

BOTH_LOADERS = ("AutoModel", "AutoModelForSeq2SeqLM")


@pytest.mark.parametrize("job", CONFIGS)
def test_the_folder_tells_the_job(fetch, tmp_path, job):
    folder = model_folder(tmp_path / "my model: v2", job)
    model = fetch(folder)
    assert (model.job, model.source, model.root, model.path, model.linked) == (job, "folder", folder, folder, ())
    assert set(model.files) == {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert not model.warnings


@pytest.mark.parametrize(
    ("job", "config", "task"),
    [
        ("embed", {"architectures": ["Qwen3ForCausalLM"]}, "feature-extraction"),
        ("generate", {"architectures": ["GPT2LMHeadModel"]}, "text-generation"),
        ("generate", {"architectures": ["T5ForConditionalGeneration"]}, "text2text-generation"),
        ("generate", {"architectures": ["LlavaForConditionalGeneration"], "vision_config": {}}, "image-text-to-text"),
        (
            "classify",
            {"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": "m.A"}},
            "text-generation",
        ),
        ("classify", {"architectures": ["X"], "auto_map": dict.fromkeys(BOTH_LOADERS, "m.A")}, "text-generation"),
        ("embed", {"architectures": ["Qwen2Model"], "auto_map": {"AutoModelForCausalLM": "m.A"}}, "feature-extraction"),
        ("generate", {"architectures": ["BertModel"]}, "feature-extraction"),
        ("classify", {"architectures": ["BertForMaskedLM"]}, "fill-mask"),
        ("classify", {"architectures": ["BertModel"]}, "feature-extraction"),
    ],
)
def test_architectures_name_tasks(inspect, tmp_path, job, config, task):
    assert inspect(model_folder(tmp_path, job, **config)).task == task


@pytest.mark.parametrize(
    ("architectures", "message"),
    [
        (["WhisperForConditionalGeneration"], "a model for automatic-speech-recognition"),
        (["BertForTokenClassification"], "a model for token-classification"),
        (["LlamaModel"], "cannot tell what.*--task"),
        (None, "cannot tell what.*--task"),
    ],
)
def test_other_tasks_are_refused_by_name(inspect, tmp_path, architectures, message):
    with pytest.raises(InputError, match=message):
        inspect(model_folder(tmp_path, architectures=architectures))
    assert inspect(tmp_path, task="embed").job == "embed"


@pytest.mark.parametrize("name", ["./lama", "../lama", "/no/lama", "~/no-lama", "a/b/c", "my lama", "x.gguf", "a/b/"])
def test_a_mistyped_path_is_called_that(hub, inspect, name):
    with pytest.raises(InputError, match=f"no file or folder {re.escape(name.replace('~', str(Path.home())))}"):
        inspect(name)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"params.json": "{}", "consolidated.00.pth": ""}, "Meta's own layout.*convert_llama_weights_to_hf.py"),
        ({"adapter_config.json": "{}"}, "PEFT adapter"),
        ({"checkpoint-5/config.json": "{}"}, "Did you mean the folder .*checkpoint-5"),
        ({"notes.txt": ""}, "no config.json and no GGUF"),
        ({"config.json": "{oops"}, "config.json of .* is not JSON"),
        ({"config.json": "[]"}, "should hold an object"),
        ({"m.gguf": "text"}, "not a GGUF model"),
        ({"m.gguf": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
    ],
)
def test_what_is_not_a_model_says_what_it_is(inspect, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        inspect(tmp_path)


def test_a_folder_without_weights_can_be_planned_but_not_served(inspect, fetch, tmp_path):
    model_folder(tmp_path, weights=None)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "model-1.safetensors"}})
    assert [notice.code for notice in inspect(tmp_path).warnings] == ["missing_weights"]
    with pytest.raises(InputError, match=r"no weights.*--no-weights"):
        fetch(tmp_path)


def test_the_index_chooses_the_shards_and_a_missing_one_is_named(fetch, tmp_path):
    model_folder(tmp_path, weights="bin")
    assert fetch(tmp_path).weights == "bin"
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    for name in ("1.safetensors", "consolidated.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"2\.safetensors is missing"):
        fetch(tmp_path)
    (tmp_path / "2.safetensors").touch()
    assert fetch(tmp_path).files[4:] == ("model.safetensors.index.json", "1.safetensors", "2.safetensors")


def test_stand_ins_for_weights_are_refused(fetch, tmp_path):
    weights = model_folder(tmp_path) / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        fetch(tmp_path)
    weights.unlink()
    weights.symlink_to("../../blobs/53aa")
    with pytest.raises(InputError, match=r"a link to \.\./\.\./blobs/53aa, which is missing"):
        fetch(tmp_path)


def test_every_folder_that_a_link_passes_through_is_listed(fetch, tmp_path):
    folder = model_folder(tmp_path / "my model", "embed")
    for name in ("disk one", "disk two", "parts"):
        (tmp_path / name).mkdir()
    shutil.move(folder / "model.safetensors", tmp_path / "disk two/weights")
    (tmp_path / "disk one/weights").symlink_to(tmp_path / "disk two/weights")
    (folder / "model.safetensors").symlink_to("../disk one/weights")
    (folder / "1_Pooling").symlink_to(shutil.move(folder / "1_Pooling", tmp_path / "parts/pooling"))
    (folder / "unused.log").symlink_to(tmp_path / "parts")
    (tmp_path / "latest").symlink_to(folder)
    model = fetch(tmp_path / "latest")
    assert model.root == folder
    assert model.linked == (tmp_path / "disk one", tmp_path / "disk two", tmp_path / "parts/pooling")


@pytest.mark.parametrize(("target", "pinned"), [("weights", False), ("{folder}/weights", True), ("../m/weights", True)])
def test_a_link_that_spells_the_folders_own_path_pins_it_there(fetch, tmp_path, target, pinned):
    folder = model_folder(tmp_path / "m")
    (folder / "model.safetensors").rename(folder / "weights")
    (folder / "model.safetensors").symlink_to(target.format(folder=folder))
    assert fetch(folder).linked == ((folder,) if pinned else ())


@pytest.mark.parametrize(
    ("architecture", "metadata", "job"),
    [
        ("llama", {}, "generate"),
        ("bert", {}, "embed"),
        ("qwen3", {"pooling_type": 3}, "embed"),
        ("bert", {"pooling_type": 4}, "rerank"),
    ],
)
def test_gguf_metadata_tells_the_job(fetch, tmp_path, architecture, metadata, job):
    file = gguf_file(tmp_path / "my model.gguf", architecture, **metadata)
    for name in (file, tmp_path):
        model = fetch(name)
        assert (model.job, model.weights, model.root, model.path) == (job, "gguf", tmp_path, file)


def test_gguf_beside_safetensors_is_for_llamacpp_or_on_request(inspect, tmp_path):
    file = gguf_file(model_folder(tmp_path) / "m-F16.gguf")
    assert inspect(tmp_path).weights == "safetensors"
    assert inspect(tmp_path, engine="llamacpp").path == file
    gguf_file(tmp_path / "m-BF16.gguf")
    assert inspect(f"{tmp_path}:f16").path == file
    with pytest.raises(InputError, match=r"no GGUF models that match Q4_0.*m-BF16.gguf, m-F16.gguf"):
        inspect(f"{tmp_path}:Q4_0")


def test_a_built_tensorrt_engine_is_recognised(fetch, tmp_path):
    write_json(tmp_path / "config.json", {"pretrained_config": {}, "build_config": {}})
    (tmp_path / "rank0.engine").touch()
    model = fetch(tmp_path)
    assert (model.weights, model.job, model.files) == ("tensorrt", "generate", ("config.json", "rank0.engine"))


def test_a_separate_tokenizer_brings_its_template(fetch, tmp_path):
    folder, words = model_folder(tmp_path / "model"), write_tokenizer(tmp_path / "words")
    (words / "chat_template.jinja").write_text("{{ messages }}")
    for name in (words, words / "tokenizer.json"):
        tokenizer = fetch(folder, tokenizer=name).tokenizer
        assert (tokenizer.path, tokenizer.chat_template) == (words, "{{ messages }}")
    with pytest.raises(InputError, match="holds no tokenizer"):
        fetch(folder, tokenizer=tmp_path)


def test_settings_that_would_be_lost_are_not_dropped_in_silence(inspect, tmp_path):
    model_folder(tmp_path)
    assert [notice.code for notice in inspect(tmp_path, revision="v1").warnings] == ["ignored_setting"]
    assert inspect(tmp_path, model_kwargs={"num_hidden_layers": 2, "torch_dtype": "float16"}).job == "generate"
    with pytest.raises(InputError, match=r"sets num_hidden_layers to 1, but .* has 2"):
        inspect(tmp_path, no_weights=True, model_kwargs={"num_hidden_layers": 1})


def test_a_local_folder_needs_no_heavy_import(tmp_path):
    script = """
import sys
from txi_backend.config.server import ServerConfig
from txi_backend.serving.models.sources import inspect_model
inspect_model(ServerConfig(model=sys.argv[1]), None)
print({"huggingface_hub", "numpy", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, model_folder(tmp_path)], text=True) == "set()\n"
