"""The package's entry points. `inspect_model` cheaply describes a model of any source, and `fetch_model` gets it."""

import os
from dataclasses import replace
from pathlib import Path

from txi_backend.config.server import Merge, ServerConfig
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models import merge, resolve

_RUNTIME_KEYS = ("dtype", "torch_dtype", "use_cache", "attn_implementation")
"""These keys of config.json say how to run a model, so `model_kwargs` may override them."""


def inspect_model(config: ServerConfig, cache: Path) -> ModelInfo:
    """Describe the model from its metadata and small JSON files. Downloads no weights."""
    revision = _revision(config)
    if isinstance(config.model, Merge):
        if config.no_weights or revision:
            raise InputError(
                "a merge takes neither no_weights nor revision. Drop the setting; a recipe can name MODEL@REVISION."
            )
        model = merge.describe_merge(config, config.model.merge, cache)
    else:
        listing = resolve.open_listing(config.model, revision)
        model = resolve.describe(config.model, listing, config.task, prefer_gguf=config.engine == "llamacpp")
        if revision and not listing.commit:
            ignored = Notice("ignored_setting", f"{model.name} is on this machine, so revision has no effect.")
            model = replace(model, warnings=(*model.warnings, ignored))
        if config.no_weights:
            from txi_backend.serving.models.no_weights import describe_copy  # It loads NumPy.

            model = describe_copy(model, cache)
    _refuse_overrides(config, model)
    if config.tokenizer:
        tokenizer = resolve.describe_tokenizer(config.tokenizer, model.task)
        model = replace(model, tokenizer=tokenizer, warnings=model.warnings + tokenizer.warnings)
    if config.draft_model and model.job == "generate":
        other = _describe_draft(*_draft(config), model)
        model = replace(model, draft_model=other, warnings=model.warnings + other.warnings)
    return model


def pinned_draft(config: ServerConfig, model: ModelInfo) -> dict[str, str]:
    """The setting that names the draft model with its commit, if it is from the Hub."""
    other = model.draft_model
    if not (config.draft_model and other and other.source == "hub" and other.revision):
        return {}
    return {"speculation": f"{_draft(config)[0]}@{other.revision}"}


def _draft(config: ServerConfig) -> tuple[str, str | None]:
    """The draft model's name and revision. A path may have an @ of its own."""
    given = str(config.draft_model)
    name, _, revision = given.rpartition("@")
    is_path = os.path.lexists(os.path.expanduser(given.partition(":")[0]))  # noqa: PTH111
    return (name, revision) if name and revision and not is_path else (given, None)


def _describe_draft(name: str, revision: str | None, model: ModelInfo) -> ModelInfo:
    is_gguf = model.weights == "gguf"
    try:  # A head such as EAGLE's names no task that txi knows, so it is given the model's.
        other = resolve.describe(name, resolve.open_listing(name, revision), model.task, prefer_gguf=is_gguf)
    except InputError as error:
        raise InputError(f"speculation is ngram, mtp or a draft model, and {error}") from None
    if (other.weights == "gguf") != is_gguf:
        raise InputError(
            f"{model.name} has {model.weights} weights, and the draft model {name} has {other.weights} weights. "
            "Set speculation to a model in the same format, or to ngram."
        )
    return other


def fetch_model(config: ServerConfig, model: ModelInfo, reporter: Reporter, *, off_host: bool = False) -> ModelInfo:
    """Download or build the model, unless `model.path` exists already, and return its description.

    That is `model` itself, except after a merge has run: its files and config were only predicted until then, so the
    launch should be planned again. With `off_host`, the server is on another machine and downloads a Hub model itself,
    so only the tokenizer is fetched here, for the workload.
    """
    resolve.require_weights(model)
    if model.tokenizer:
        resolve.fetch(model.tokenizer, None, reporter)
    if other := model.draft_model:
        resolve.require_weights(other)
        if not (off_host and other.source == "hub"):
            resolve.fetch(other, _draft(config)[1], reporter)
    if isinstance(config.model, Merge):
        if not model.path.is_dir():
            merge.run_merge(config, config.model.merge, model, reporter)
            return inspect_model(config, model.root.parents[1])
    elif model.source == "no_weights":
        from txi_backend.serving.models.no_weights import write_copy

        write_copy(model, lambda: resolve.reopen(model, _revision(config)), config.remote_code, reporter)
    elif off_host and model.source == "hub":
        sizes = {file: size for file, size in model.sizes.items() if file == "tokenizer.json"}
        resolve.fetch(replace(model, sizes=sizes), _revision(config), reporter)
    else:
        resolve.fetch(model, _revision(config), reporter)
    return model


def fetch_step(model: ModelInfo) -> str:
    """Return the start-up step under which a report shows the time of `fetch_model`."""
    return {"no_weights": "random_weights", "merge": "merge"}.get(model.source, "download")


def _revision(config: ServerConfig) -> str | None:
    """Return the revision, which optimum-benchmark's configs give in `model_kwargs`."""
    given = config.model_kwargs.get("revision")
    if given and config.revision and str(given) != config.revision:
        raise InputError(f"revision is {config.revision}, but model_kwargs says {given}. Drop one of them.")
    return str(given) if given else config.revision


def _refuse_overrides(config: ServerConfig, model: ModelInfo) -> None:
    """Refuse `model_kwargs` that contradict config.json. Neither engines nor random weights would apply them."""
    settings = model.configs.get("config.json", {})
    for key, value in config.model_kwargs.items():
        if key in settings and key not in _RUNTIME_KEYS and settings[key] != value:
            raise InputError(
                f"model_kwargs sets {key} to {value!r}, but {model.name} has {settings[key]!r}, and servers load a "
                "model as its config.json says. Drop it, or put an edited config.json and the tokenizer in a folder "
                "and run that with --no-weights."
            )
