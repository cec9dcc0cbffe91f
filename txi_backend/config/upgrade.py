"""Keeps a config that txi saved running as it did, in one step as it is loaded."""

import re
from collections.abc import Collection
from pathlib import Path

from txi_backend.config.given import Unused, unused_settings
from txi_backend.config.reading import Tree
from txi_backend.config.run import RunConfig
from txi_backend.core.own_files import is_report
from txi_backend.core.types import Notice
from txi_backend.errors import InputError


def is_of_a_run(file: Path) -> bool:
    return file.name == "config.yaml" and is_report(file.with_name("report.json"))


def upgrade_config(tree: Tree, file: Path, given: Collection[str]) -> tuple[Tree, tuple[Notice, ...]]:
    """Drop, with a warning, each setting of the file that has no effect, and that would be refused for that.

    `given` names the settings that were laid over the file, which stay as they are.
    """
    if is_of_a_run(file) and isinstance(tree.get("slo"), list) and "slo" not in given:
        # A bare 1 once meant 100%, and was saved as it was typed.
        tree = tree | {"slo": [re.sub(r"(?<=[<=])1(\.0*)?$", "100%", str(text)) for text in tree["slo"]]}
    notices = []
    while unused := next((each for each in _unused(tree) if each.misleading and each.key not in given), None):
        section, _, name = unused.key.partition(".")
        if name not in tree.get(section, ()):  # It comes from a preset.
            break
        tree = tree | {section: {key: value for key, value in tree[section].items() if key != name}}
        notices.append(unused.notice)
    return tree, tuple(notices)


def _unused(tree: Tree) -> list[Unused]:
    if re.search(r"\b(load|turns|preset)\b", str(tree.get("matrix"))):  # Some variant may use the setting.
        return []
    sections = {name: tree[name] for name in ("preset", "workload", "load", "slo") if tree.get(name)}
    try:
        return list(unused_settings(RunConfig(**sections | {"server": {"model": "any"}})))
    except InputError:  # It is reported when the whole config is checked.
        return []
