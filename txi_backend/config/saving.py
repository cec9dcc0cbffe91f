"""A config as txi stores it: without secrets, and with paths that hold from any folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

import yaml

from txi_backend.config.base import Section
from txi_backend.config.files import FORMAT
from txi_backend.config.run import RunConfig
from txi_backend.config.secrets import is_secret_name, mask_tree


def _absolute(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _absolute(path) for name, path in value.items()}
    return str(Path(value).absolute()) if Path(value).exists() else value


def stored(run: RunConfig, *, defaults: bool) -> dict[str, Any]:
    tree = run.model_dump(mode="json", exclude_defaults=not defaults)
    for section, name in (
        ("server", "model"),
        ("server", "tokenizer"),
        ("workload", "dataset"),
        ("workload", "tokenizer"),
    ):
        if value := tree.get(section, {}).get(name):
            tree[section][name] = _absolute(value)
    return dict(mask_tree(tree))


def config_yaml(run: RunConfig) -> bytes:
    """Repeats the run. Secrets come from the environment then: TXI_API_KEY, and forwarded variables by name."""
    tree = {"format": FORMAT, **stored(run, defaults=False)}
    server = tree["server"]
    if server.get("api_key"):
        del server["api_key"]
    if "environment" in server:
        names = [entry.partition("=")[0] for entry in server["environment"]]
        pairs = zip(names, server["environment"], strict=True)
        server["environment"] = [name if is_secret_name(name) else entry for name, entry in pairs]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).encode()


def fingerprint(config: Section) -> str:
    """Equal for equal settings, in later releases too: defaults are left out, so a new field changes nothing."""
    tree = config.model_dump(mode="json", exclude_defaults=True)
    for section in (tree, tree.get("server", {})):
        if section.get("api_key"):
            section["api_key"] = True  # A hash of a weak key would give it away.
    return hashlib.sha256(json.dumps(mask_tree(tree), sort_keys=True).encode()).hexdigest()[:16]
