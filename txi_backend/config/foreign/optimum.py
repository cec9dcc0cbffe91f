"""Translates one optimum-benchmark run into txi's settings."""

from typing import Any

from txi_backend.config.foreign.backend import DESCRIPTIVE, INERT, from_backend
from txi_backend.config.foreign.hydra import HydraRun
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError

_ENGINES = {"vllm": "vllm", "tensorrt-llm": "trtllm", "llama_cpp": "llamacpp", "pytorch": "builtin"}
_BUSY_GPU = {"warn": "warn", "error": "error", "kill": "error"}
"""txi never ends someone else's process, so `kill` refuses to start instead."""


def translate(job: HydraRun) -> tuple[dict[str, Any], list[str]]:
    """Settings by dotted name, and the job's keys that have no meaning here."""
    server, idle = _server(job)
    settings = {f"server.{name}": value for name, value in server.items()} | _scenario(job)
    # optimum-benchmark used the seed and the processor to generate inputs.
    if "server.seed" in settings:
        settings["workload.seed"] = settings.pop("server.seed")
    if "processor" in idle:
        idle.remove("processor")
        settings["workload.tokenizer"] = job.take("backend.processor")
    for name in ("launcher.name", "launcher._target_", "hydra.mode", "hydra.sweeper.params"):
        job.take(name)
    return settings, [*(f"backend.{name}" for name in idle), *job.left()]


def _server(job: HydraRun) -> tuple[dict[str, Any], list[str]]:
    known = {*ServerConfig.model_fields, *DESCRIPTIVE, *INERT}
    names = [name for name in job.keys("backend") if name in known]
    if (backend := job.take("backend.name")) is None:
        raise InputError(
            "it reads as an optimum-benchmark config, but names no backend; add `backend: py-txi` to defaults"
        )
    if backend != "py-txi":
        engine = f" --engine {_ENGINES[backend]}" if str(backend) in _ENGINES else ""
        raise InputError(
            f"its backend is {backend}, and txi runs only optimum-benchmark configs whose backend is py-txi. "
            f"Change the backend, or run `txi bench MODEL{engine}`"
        )
    given = {name: job.take(f"backend.{name}") for name in names}
    visible = "hydra.job.env_set.CUDA_VISIBLE_DEVICES"
    if job.has(visible) and given.get("device") == "cuda" and given.get("device_ids") is None:
        given["device_ids"] = job.take(visible)
    server, idle = from_backend(given)
    if _is_on(job, "launcher.device_isolation"):
        action = str(job.take("launcher.device_isolation_action", "warn"))
        if action not in _BUSY_GPU:
            raise InputError(f"launcher.device_isolation_action is {action!r}; use warn, error or kill")
        server["busy_gpu"] = _BUSY_GPU[action]
    return server, idle


def _scenario(job: HydraRun) -> dict[str, Any]:
    """The workload and load, with optimum-benchmark's defaults. It sent a batch as that many requests at once."""
    section = "benchmark" if job.has("benchmark") and not job.has("scenario") else "scenario"
    for part in ("", ".input_shapes", ".generate_kwargs"):
        job.keys(section + part)
    if (name := job.take(f"{section}.name", "inference")) != "inference":
        raise InputError(f"its scenario is {name}, and txi runs only the inference scenario")
    for always in ("_target_", "latency", "memory", "energy"):
        job.take(f"{section}.{always}")

    def count(name: str, default: int, least: int = 1) -> int:
        value = job.take(f"{section}.{name}", default)
        if not str(value).isdecimal() or int(value) < least:
            raise InputError(f"{section}.{name} is {value!r}; write a whole number of {least} or more")
        return int(value)

    batch = count("input_shapes.batch_size", 2)
    iterations, duration = count("iterations", 10, 0), job.take(f"{section}.duration", 10)
    duration = None if str(duration) in ("0", "0.0") else duration
    if not (iterations or duration):
        raise InputError(f"{section}.iterations and {section}.duration are both 0, so nothing would run; raise one")
    tokens = count("generate_kwargs.max_new_tokens", count("generate_kwargs.min_new_tokens", 0, 0) or 100)
    settings = {
        "workload.input_tokens": count("input_shapes.sequence_length", 16),
        "workload.output_tokens": count("new_tokens", tokens),
        "workload.batch_size": 1,
        "workload.any_task": True,  # One scenario serves every model there, and the task is not known yet.
        "workload.temperature": 1.0 if _is_on(job, f"{section}.generate_kwargs.do_sample") else None,
        "load.concurrency": batch,
        "load.requests": iterations * batch or None,
        "load.duration": duration,
        "load.stop_at": "both" if iterations and duration else None,
        "load.warmup": count("warmup_runs", 10, 0) * batch,
    }
    return {name: value for name, value in settings.items() if value is not None}


def _is_on(job: HydraRun, name: str) -> bool:
    """Whether a switch is on. Hydra's YAML has more words for true and false than txi's."""
    word = str(job.take(name, False)).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError(f"{name} is {word!r}; write true or false")
    return word in ("true", "yes", "on", "1")
