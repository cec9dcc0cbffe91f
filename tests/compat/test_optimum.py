import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.support import TXI
from tests.support.scripted import Scripted
from txi_backend import InputError, PyTXIConfig, ServerConfig
from txi_backend.config.run import RunConfig
from txi_backend.config.saving import config_yaml, fingerprint

MODEL = "backend: {model: acme/tiny}\n"


def sweep(**params):
    return yaml.safe_dump({"hydra": {"sweeper": {"params": {k.replace("__", "."): v for k, v in params.items()}}}})


def test_the_gpu_sample_keeps_its_meaning(read, samples):
    [variant] = read(samples / "examples/cuda_tgi_llama.yaml")
    assert variant.run == RunConfig(
        server={
            "model": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
            "device": "cuda",
            "device_ids": "0",
            "cuda_graphs": 0,
            "no_weights": True,
        },
        workload={"input_tokens": 64, "output_tokens": 32, "batch_size": 1, "any_task": True},
        load={"concurrency": 1, "requests": 10, "duration": 10, "stop_at": "both", "warmup": 10},
    )


def test_the_cpu_sample_is_a_matrix_with_one_warning(read, samples):
    variants = read(samples / "tests/cpu_inference_py_txi_gpt2.yaml")
    assert [v.settings for v in variants] == [{"server.no_weights": True}, {"server.no_weights": False}]
    assert {(v.run.server.model, v.run.server.device) for v in variants} == {("openai-community/gpt2", "cpu")}
    [notice] = variants[1].notices
    listed = set(notice.message.rstrip(".").partition(": ")[2].split(", "))
    assert listed == {"name", "print_report", "log_report", "scenario.call_kwargs"} | {
        f"hydra.{name}" for name in ("run", "sweep", "job")
    }


def test_the_command_line_wins_and_takes_contradicting_values_with_it(read, samples):
    config = samples / "examples/cuda_tgi_llama.yaml"
    [variant] = read(config, "server.device=cpu", "load.requests=3", "workload.output_tokens=5")
    run = variant.run
    assert (run.server.device, run.server.device_ids, run.workload.output_tokens) == ("cpu", None, 5)
    assert (run.load.requests, run.load.duration) == (3, None)
    assert read(config, "server.gpus=2")[0].run.server.device_ids is None


@pytest.mark.parametrize("pin", ["server.no_weights=false", "backend.no_weights=false"])
def test_a_swept_value_is_pinned_by_either_name(read, samples, pin):
    [variant] = read(samples / "tests/cpu_inference_py_txi_gpt2.yaml", pin)
    assert (variant.settings, variant.run.server.no_weights) == ({}, False)


def test_a_swept_batch_keeps_iterations_and_warm_up_in_step(optimum):
    variants = optimum(
        MODEL + "scenario: {iterations: 3, warmup_runs: 2}\n" + sweep(scenario__input_shapes__batch_size="1,4")
    )
    loads = [(v.run.load.concurrency, v.run.load.requests, v.run.load.warmup) for v in variants]
    assert loads == [([1], 3, 2), ([4], 12, 8)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [("0, 1,", ["0", "1"]), ("'0,1',2", ["0,1", "2"]), ("range(0, 4, 2)", ["0", "2"]), ("choice(3,null)", ["3", None])],
)
def test_sweep_forms(optimum, values, expected):
    assert [v.run.server.device_ids for v in optimum(MODEL + sweep(backend__device_ids=values))] == expected


def test_a_sweep_that_starts_with_null_is_still_a_matrix(optimum):
    variants = optimum(MODEL + sweep(backend__dtype="null,float16"))
    assert [v.settings for v in variants] == [{"server.dtype": None}, {"server.dtype": "float16"}]


def test_interpolation_follows_the_sweep_and_the_environment(optimum, monkeypatch):
    monkeypatch.setenv("OWNER", "acme")
    variants = optimum(
        "backend:\n  model: ${oc.env:OWNER}/tiny-${size}\n  dtype: ${oc.env:NOT_SET_ANYWHERE,float16}\n"
        "scenario:\n  input_shapes:\n    sequence_length: ${size}\n  new_tokens: ${.input_shapes.sequence_length}\n"
        + sweep(size="8,9")
    )
    seen = [(v.run.server.model, v.run.server.dtype, v.run.workload.output_tokens) for v in variants]
    assert seen == [("acme/tiny-8", "float16", 8), ("acme/tiny-9", "float16", 9)]
    assert variants[0].notices == ()


@pytest.mark.parametrize(("order", "model"), [("[_self_, base]", "base"), ("[base, _self_]", "own"), ("[base]", "own")])
def test_later_defaults_win(read, tmp_path, order, model):
    (tmp_path / "base.yaml").write_text("defaults: [{backend: py-txi}]\nbackend: {model: base, num_shard: 2}")
    server = read(f"defaults: {order}\nbackend: {{model: own}}")[0].run.server
    assert (server.model, server.num_shard) == (model, 2)


def test_a_group_file_lands_under_its_group(read, tmp_path):
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/mine.yaml").write_text("defaults: [py-txi]\nmodel: acme/tiny")
    assert read("defaults: [benchmark, {backend: mine}]")[0].run.server.model == "acme/tiny"


def test_the_older_section_names(read):
    [variant] = read(
        "defaults: [{backend: py-txi}, {benchmark: inference}, experiment, _self_, {override hydra/job_logging: x}]\n"
        "experiment_name: old\nbackend: {model: acme/tiny, device: cuda}\n"
        "benchmark: {input_shapes: {batch_size: 4, sequence_length: 256}, new_tokens: 7}\n"
        "hydra: {job: {env_set: {CUDA_VISIBLE_DEVICES: 3}}}"
    )
    run = variant.run
    assert (run.load.concurrency, run.workload.input_tokens, run.workload.output_tokens) == ([4], 256, 7)
    assert run.server.device_ids == "3"


@pytest.mark.parametrize(
    ("on", "action", "busy"), [("yes", "kill", "error"), ("true", "warn", "warn"), ("false", "error", "warn")]
)
def test_device_isolation(optimum, on, action, busy):
    [variant] = optimum(MODEL + f"launcher: {{device_isolation: {on}, device_isolation_action: {action}}}")
    assert variant.run.server.busy_gpu == busy


def test_a_minimum_of_zero_is_no_minimum(optimum):
    assert optimum(MODEL + "scenario: {duration: 0}")[0].run.load.duration is None
    assert optimum(MODEL + "scenario: {iterations: 0}")[0].run.load.requests is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [{backend: vllm}]\n" + MODEL, "backend is vllm.*--engine vllm"),
        (MODEL, "names no backend"),
        ("defaults: [{backend: py-txi}, {scenario: training}]\n" + MODEL, "scenario is training"),
        ("defaults: [{backend: py-txi}, _gone_]", "_gone_.yaml, which does not exist"),
        ("defaults: [config]", "includes itself"),
        ("defaults: py-txi", "must be a list"),
        ("backend: py-txi", "must hold keys and values"),
        ("backend: {name: py-txi, model: '???'}", "required value"),
        ("backend: {name: py-txi, model: '${backend.model}'}", "backend.model: Recursive"),
        ("backend: {name: py-txi, model: '${nmae}'}", "'nmae' not found"),
        ("backend: {name: py-txi, model: '${now:%H}'}", "only under Hydra"),
        ("backend: {name: py-txi, model: m}\nscenario: {iterations: -1}", "scenario.iterations is -1"),
        ("backend: {name: py-txi, model: m}\nscenario: {iterations: 0, duration: 0}", "nothing would run"),
        ("backend: {name: py-txi}\n" + sweep(backend__model="glob(*)"), "cannot read the sweep"),
        ("backend: {name: py-txi}\n" + sweep(backend__seed="range(999999999)"), "the limit is 1,000"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(("api", "generated"), [("tgi", 12), ("tei", 0)])
def test_one_scenario_serves_either_task_and_the_report_keeps_the_warning(tmp_path, api, generated):
    config = tmp_path / "saved.json"
    scenario = {"iterations": 2, "duration": 0, "warmup_runs": 0, "new_tokens": 3, "generate_kwargs": {"num_beams": 2}}
    config.write_text(json.dumps({"backend": {"name": "py-txi", "model": "acme/tiny"}, "scenario": scenario}))
    with Scripted(api=api) as server:
        command = [*TXI, "bench", "-c", config, "--url", server.url, "--json", "--out", tmp_path / "run"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    report = json.loads(done.stdout)
    [warning] = [w["message"] for w in report["warnings"] if w["code"] == "ignored_setting"]
    assert "scenario.generate_kwargs.num_beams" in warning
    [stage] = report["stages"]
    assert (stage["load"]["concurrency"], stage["requests"]["ok"], stage["tokens"]["output"] or 0) == (2, 4, generated)


def test_reading_our_own_config_loads_no_translator(tmp_path):
    (tmp_path / "own.yaml").write_text("server: {model: m}")
    code = (
        "import sys, pathlib; from txi_backend.config.loading import load_config;"
        "load_config(pathlib.Path('own.yaml')); print(*(m for m in sys.modules if '.foreign' in m))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert loaded.split() == []


def test_pytxiconfig_is_saved_as_the_server_config_it_stands_for(read, caplog):
    config = PyTXIConfig(
        name="py-txi",
        version="0.10",
        _target_="somewhere.Backend",
        library="transformers",
        model="acme/tiny",
        processor="acme/tiny",
        device="cuda:1",
        sharded="false",
        inter_op_num_threads=2,
        volumes=None,
        environment=None,
        connection_timeout=None,
    )
    plain = RunConfig(server=ServerConfig(model="acme/tiny", device="cuda", device_ids="1", sharded=False))
    assert (config.name, config.inter_op_num_threads) == ("py-txi", 2)
    assert "left out: inter_op_num_threads." in caplog.text
    assert read(config_yaml(RunConfig(server=config)).decode())[0].run == plain
    assert fingerprint(config) == fingerprint(plain.server)


def test_pytxiconfig_suggests_the_near_name():
    with pytest.raises(InputError, match="did you mean 'quantize'"):
        PyTXIConfig(model="m", quantise="fp8")


def test_cuda_without_ids_means_every_gpu():
    assert PyTXIConfig(model="m", device="cuda").gpus == "all"
    assert PyTXIConfig(model="m", device="cuda", num_shard=2).gpus is None


def test_a_token_moves_to_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "earlier")
    config = PyTXIConfig(model="m", model_kwargs={"token": "sesame-sesame", "revision": "v1"})
    assert (config.model_kwargs, os.environ["HF_TOKEN"]) == ({"revision": "v1"}, "sesame-sesame")


def test_cases_in_our_own_matrix_vary_together_and_can_be_pinned(read):
    text = "server: {model: m}\nmatrix: {cases: [{load.rate: 1, load.requests: 5}, {load.rate: 2, load.requests: 9}]}"
    assert [(v.run.load.rate, v.run.load.requests) for v in read(text)] == [([1], 5), ([2], 9)]
    assert [(v.run.load.rate, v.run.load.requests) for v in read(text, "load.requests=3")] == [([1], 3), ([2], 3)]
