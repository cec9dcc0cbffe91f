"""The settings that an engine must take, and what happens to those it leaves."""

from typing import Any

from txi_backend.config.server import ServerConfig
from txi_backend.config.values import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft
from txi_backend.serving.facts import ModelInfo

HANDLED_ELSEWHERE = frozenset(
    {"model", "task", "revision", "no_weights", "model_kwargs"}  # the model's source
    | {"engine", "runtime", "image", "engine_args", "environment", "host", "ports", "sharded", "check_fit"}  # the plan
    | {"device", "device_ids", "gpus", "devices", "host_root", "busy_gpu"}  # the choice of GPUs
    | {"connection_timeout", "first_request_timeout", "replicas"}  # the launch
)
"""Every other field of ServerConfig, a new one included, has to be taken from the draft."""

_ESSENTIAL = ("dtype", "pooling", "quantize", "kv_cache_dtype", "num_shard", "pipeline_parallel", "api_key")
"""Without these the user would get another model, or an open server."""

_ASKS_NOTHING = {"dtype": "auto", "kv_cache_dtype": "auto", "num_shard": 1, "pipeline_parallel": 1, "api_key": False}
_CONTAINER_ONLY = ("shm_size", "memory_limit", "volumes")
_HONOURED_KWARGS = ("trust_remote_code", "torch_dtype", "dtype", "revision")


def with_model_kwargs(config: ServerConfig) -> ServerConfig:
    """The config with those `model_kwargs` that are settings under another name moved to their fields."""
    update: dict[str, Any] = {"trust_remote_code": config.remote_code or None}
    if given := config.model_kwargs.get("dtype") or config.model_kwargs.get("torch_dtype"):
        dtype = str(given).removeprefix("torch.")
        if dtype not in ("auto", "float16", "bfloat16", "float32"):
            raise InputError(f"model_kwargs names the dtype {dtype}. Use float16, bfloat16 or float32.")
        if dtype != "auto":
            if config.dtype not in (None, "auto", dtype):
                raise InputError(f"dtype is {config.dtype}, but model_kwargs says {dtype}. Drop one of them.")
            update["dtype"] = dtype
    return config.model_copy(update=update)


def given_settings(config: ServerConfig, model: ModelInfo) -> dict[str, Any]:
    """What the user asked of the engine and the runtime."""
    if config.pooling and model.job != "embed":
        raise InputError(f"pooling applies only to embeddings, and {model.name} does {model.task}. Drop pooling.")
    settings = {
        name: value
        for name, field in ServerConfig.model_fields.items()
        if name not in HANDLED_ELSEWHERE
        and (value := getattr(config, name)) != field.get_default(call_default_factory=True)
        and value != _ASKS_NOTHING.get(name)
    }
    return settings | {f"model_kwargs.{key}": "" for key in config.model_kwargs if key not in _HONOURED_KWARGS}


def settle_leftovers(draft: Draft) -> None:
    """Refuse or warn about each setting that no one took."""
    for name, value in draft.settings.items():
        if name == "api_key":
            raise InputError(
                f"{draft.title} has no API key. Keep it on 127.0.0.1, or set api_key to false to publish it open."
            )
        if name in _ESSENTIAL:
            raise InputError(f"{name} is {value}, which {draft.title} cannot honour. Drop it, or use another engine.")
        # What an engine lacks is already off.
        if value is False or (name == "speculate" and value == 0):
            continue
        if name in _CONTAINER_ONLY:
            reason = "the server runs as a process, not in a container"
        elif name == "kubernetes":
            reason = "the runtime is not kubernetes"
        else:
            reason = f"{draft.title} has no such setting"
        draft.warnings.append(Notice("ignored_setting", f"{name} has no effect: {reason}."))
