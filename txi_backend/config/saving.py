"""A config as txi stores it: without secrets, and with paths that hold from any folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

import yaml

from txi_backend.config.base import Section
from txi_backend.config.presets import PRESETS
from txi_backend.config.reading import FORMAT, overlaid, possible_paths
from txi_backend.config.run import RunConfig
from txi_backend.core.secrets import MASK, is_secret_name, mask_tree


def stored(run: RunConfig, *, defaults: bool) -> dict[str, Any]:
    """The config as plain data to save, with or without the settings that have their default values."""
    tree = run.model_dump(mode="json", exclude_defaults=not defaults)
    for dotted, value in possible_paths(tree).items():
        if Path(value).exists():
            tree = overlaid(tree, {dotted: str(Path(value).absolute())})
    return dict(mask_tree(tree))


def config_yaml(run: RunConfig) -> bytes:
    """The config file that repeats a run. Secrets then come from TXI_API_KEY and from variables forwarded by name."""
    tree = {"format": FORMAT, **stored(run, defaults=False)}
    if run.preset:  # What the preset would fill in is written out, even where it was put back to its default.
        whole = stored(run, defaults=True)
        tree["workload"] = {key: whole["workload"][key] for key in PRESETS[run.preset].workload} | tree.get(
            "workload", {}
        )
        tree["slo"] = run.slo
    tree.pop("label", None)
    server = tree["server"]
    if server.get("api_key"):
        del server["api_key"]
    if "environment" in server:
        names = [entry.partition("=")[0] for entry in server["environment"]]
        pairs = zip(names, server["environment"], strict=True)
        server["environment"] = [name if is_secret_name(name) or MASK in entry else entry for name, entry in pairs]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).encode()


def fingerprint(config: Section) -> str:
    """A hash of the settings. It leaves defaults out, so that a later release's new fields do not change it."""
    return hashlib.sha256(json.dumps(mask_tree(_settings(config)), sort_keys=True).encode()).hexdigest()[:16]


def _settings(config: Section) -> dict[str, Any]:
    tree = config.model_dump(mode="json", exclude_defaults=True)
    tree.pop("label", None)
    for section in (tree, tree.get("server", {})):
        if section.get("api_key"):
            section["api_key"] = True  # A hash of a weak key would give it away.
        if "slurm" in section:  # A run that met its time limit may be resumed with a longer one.
            section["slurm"].pop("time", None)
            if not section["slurm"]:
                del section["slurm"]
    return tree
