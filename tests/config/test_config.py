"""Config files, --set and flags become the same typed values, and bad ones are named."""

import json

import pytest

from txi_backend import InputError, ServerConfig
from txi_backend.cli.options import Given
from txi_backend.cli.settings import variants_of
from txi_backend.config.base import parse_duration
from txi_backend.core.secrets import mask, mask_args, mask_tree

YAML = "server:\n  model: acme/llm  # café\n  device_ids: 0\nload:\n  concurrency: 1,8\n  duration: 1m30s\n"
TREE = {"server": {"model": "acme/llm", "device_ids": 0}, "load": {"concurrency": [1, 8], "duration": 90}}
TOML = '[server]\nmodel = "acme/llm"\ndevice_ids = [0]\n[load]\nconcurrency = [1, 8]\nduration = "90s"\n'


def variants(config=None, assignments=(), model=None, flags=None):
    return variants_of(Given(model, config, list(assignments), flags or {}))


def load(tmp_path, text, name="txi.yaml", **given):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return variants(tmp_path / name, **given)[0].run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.JSON", json.dumps(TREE, indent="\t")), ("a.toml", TOML)]
)
def test_every_format_and_encoding_gives_the_same_run(tmp_path, name, text, encoding):
    run = load(tmp_path, text.replace("\n", "\r\n").encode(encoding), name)
    assert (run.server.model, run.server.device_ids) == ("acme/llm", "0")
    assert (run.load.concurrency, run.load.duration) == ([1, 8], 90)


def test_w10_zero_is_a_value_and_yaml_guesses_nothing(tmp_path):
    text = "server: {model: m, cuda_graphs: 0, disable_custom_kernels: false, revision: 0123456, engine_args: {a: off}}"
    server = load(tmp_path, text).server
    assert (server.cuda_graphs, server.disable_custom_kernels) == ("0", False)
    assert (server.revision, server.engine_args) == ("0123456", {"a": "off"})


def test_flags_win_over_set_which_wins_over_the_file(tmp_path):
    assignments = ["load.duration=5s", "server.device_ids=0,1", "load.concurrency=[2]", "server.api_key=123#456"]
    run = load(tmp_path, YAML, assignments=assignments, flags={"load.concurrency": "4"})
    assert (run.load.duration, run.server.device_ids, run.load.concurrency) == (5, "0,1", [4])
    assert run.server.api_key == "123#456"


@pytest.mark.parametrize(("given", "gpus"), [("2", 2), ("0,1", "0,1"), ("all", "all"), ("device=1", "device=1")])
def test_a_bare_number_of_gpus_is_a_count(given, gpus):
    assert variants(model="m", flags={"server.gpus": given})[0].run.server.gpus == gpus


def test_a_relative_path_is_found_beside_the_config(tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello")
    run = load(tmp_path, "server: {model: m}\nworkload: {dataset: prompts.txt}")
    assert run.workload.dataset == tmp_path / "prompts.txt"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("server: {model: m, gpu: 1}", "server: unknown key 'gpu'; did you mean 'gpus'"),
        ("model: m", "did you mean 'server.model'"),
        ("server: {model: m}\nworkload: {dataset: ~nobody-here/x}", "home folder of an unknown user"),
        ("server: {model: m, volumes: ['/a:/b', '/a:/c']}", "mounted twice"),
        ("sever: {model: m}", "did you mean 'server'"),
        (
            "server: {model: m, task: automatic-speech-recognition}",
            "cannot serve the task 'automatic-speech-recognition'",
        ),
        ("server: {model: m, device: cpu, device_ids: 0}", "device is cpu"),
        ("server: {url: 'http://h', dtype: float16}", "already runs cannot be given dtype"),
        ("server: {url: 'http://u:hunter22@h'}", "use api_key"),
        ("server: {model: m, api_key: 'hunter22 x'}", "printable ASCII"),
        ("server: {model: m}\nload: {duration: soon}", "load.duration: 'soon' is not a duration"),
        ("server: {model: m}\nload: {concurrency: [0]}", "load.concurrency: expected greater than 0"),
        ("server: {model: m}\nload: {search: true}", "search needs a limit"),
        ("server: {model: m}\nslo: ttft<1", "is not an SLO"),
        ("server:\n  model: a\n  model: b", "line 3: 'model' is given twice"),
        ("server:\n  api_key: hunter22\n model: [", "line 3"),
        ("format: 2\nserver: {model: m}", "upgrade txi-backend"),
        ("server: &a {model: *a}", "more than 100,000 values"),
        ("[" * 600, "nested too deeply"),
        ("", "holds no settings"),
        ("load: {requests: 1}", "name a model"),
        ("server: {model: m}\nmatrix: {server.dtype: float16}", "must be a list"),
        ("server: {model: m}\nmatrix: {server.dtipe: [float16]}", "did you mean 'dtype'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_names_the_cause(tmp_path, text, said):
    with pytest.raises(InputError) as error:
        load(tmp_path, text)
    assert said in str(error.value) and "hunter22" not in str(error.value)


def test_server_config_in_python_is_as_strict_and_hides_its_key():
    with pytest.raises(InputError, match="did you mean 'num_shard'"):
        ServerConfig(model="m", num_shards=2)
    assert "hunter22" not in repr(ServerConfig(model="m", api_key="hunter22", environment=["HF_TOKEN=hunter22"]))


@pytest.mark.parametrize(
    ("text", "seconds"), [(90, 90), ("500ms", 0.5), ("1h30m", 5400), (" 2 min", 120), ("1d", 86400)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_secrets_are_masked_by_name_and_by_shape_and_limits_on_tokens_are_not():
    words = ["--api-key", "abc", "--max-total-tokens", "9", "HF_TOKEN=abc", "--hf-token=abc", "--eos-token-id", "2"]
    assert mask_args(words) == ["--api-key", "***", *words[2:4], "HF_TOKEN=***", "--hf-token=***", *words[6:]]
    assert mask_tree({"Authorization": "abc", "tokenizer": "t"}) == {"Authorization": "***", "tokenizer": "t"}
    assert mask(r"api_key: Some(\"abc\") hf_" + "a" * 30) == r"api_key: Some(\"***\") ***"


def test_a_matrix_crosses_its_axes_drops_twins_and_keeps_one_servers_variants_together():
    axes = ["workload.input_tokens=8,8-8,16", "server.quantize=null,fp8"]
    found = variants(model="m", flags={"matrix": axes})
    assert [(v.run.server.quantize, v.run.workload.input_tokens) for v in found] == [
        *((None, 8), (None, 16), ("fp8", 8), ("fp8", 16))
    ]
