"""From the name in a config to files on disk, in two steps: look, which is cheap, and fetch."""

from dataclasses import replace
from pathlib import Path

from txi_backend.config.server import ServerConfig
from txi_backend.config.values import Reporter
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models import checkpoints


def inspect_model(config: ServerConfig, cache: Path) -> ModelInfo:
    """Describe the model from its metadata and small JSON files. Downloads no weights."""
    listing = checkpoints.open_listing(config.model_name, config.revision)
    model = checkpoints.describe(config.model_name, listing, config.task, prefer_gguf=config.engine == "llamacpp")
    if config.tokenizer:
        model = replace(model, tokenizer=checkpoints.describe_tokenizer(config.tokenizer, model.task))
    return model


def fetch_model(config: ServerConfig, model: ModelInfo, reporter: Reporter) -> None:
    """Make `model.path` exist. Cheap when it does."""
    checkpoints.require_weights(model)
    if model.tokenizer:
        checkpoints.fetch(model.tokenizer, None, reporter)
    checkpoints.fetch(model, config.revision, reporter)
