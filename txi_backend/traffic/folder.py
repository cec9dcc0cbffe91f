"""Writes the folder of an import, which `txi bench -c` and `txi tune -c` take from wherever it is moved to."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from txi_backend.config.presets import PRESETS
from txi_backend.core.files import replacing, write_atomically
from txi_backend.core.own_files import is_page
from txi_backend.errors import InputError
from txi_backend.traffic.description import Imported, Traffic
from txi_backend.traffic.report import write_page

CONFIG, TRACE, DESCRIPTION, PAGE = "config.yaml", "trace.jsonl", "traffic.json", "traffic.html"
_SEARCH_COMMENT = """\
# `txi tune` and `txi bench --search` add these settings to `load`, and drop its replay.
# The SLO is only a usual one for such lengths. Write your own here, or give --slo.
"""
_PRESET_UP_TO = ((1000, "chat"), (8000, "agent"))
"""The preset whose SLO suits traffic in which 95% of the prompts are no longer than this."""


def check_folder(folder: Path, source: Path) -> None:
    """Refuse a folder in which an import would replace its source, or a file that no import wrote."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give --out a folder")
    taken = [name for name in (CONFIG, TRACE, DESCRIPTION, PAGE) if (folder / name).exists()]
    if any((folder / name).resolve() == source.resolve() for name in taken):
        raise InputError(f"{source} would be replaced by its own import; give another --out")
    if taken and not is_page(folder / PAGE):
        raise InputError(f"{folder / taken[0]} is not from an earlier import, and would be lost; give another --out")


def default_slo(traffic: Traffic) -> list[str]:
    longest = traffic.window.input_tokens.p95
    name = next((name for most, name in _PRESET_UP_TO if longest <= most), "summarize")
    return list(PRESETS[name if traffic.output_tokens else "embed"].slo)


def write_folder(folder: Path, imported: Imported) -> None:
    traffic, model = imported.traffic, imported.traffic.model_to_serve
    sections: dict[str, Any] = {"server": {"model": model} if model else {}}
    sections |= {"workload": {"dataset": TRACE, **imported.workload}, "load": imported.load}
    search = {"search_by": "rate", **imported.search, "slo": default_slo(traffic)}
    config = _yaml({name: section for name, section in sections.items() if section})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_page(folder / PAGE, traffic)  # First, since it marks the folder as an import's.
        with replacing(folder / TRACE, 0o600 if traffic.keeps_text else 0o666) as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in imported.rows)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; check the folder and its free space") from None
    write_atomically(folder / DESCRIPTION, msgspec.json.encode(traffic), b"\n")
    write_atomically(folder / CONFIG, f"{config}{_SEARCH_COMMENT}{_yaml({'search': search})}".encode())


def _yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
