"""Writes docs/reference.md from the code, as `make docs` does. A test fails while that page is out of date."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import msgspec
import typer.main

from txi_backend.cli import options
from txi_backend.cli.app import app
from txi_backend.config.limits import LIMITS, MOST_STAGES
from txi_backend.config.presets import PRESETS
from txi_backend.config.run import LoadConfig, RunConfig, WorkloadConfig
from txi_backend.config.server import KubernetesConfig, ServerConfig
from txi_backend.config.slurm import SlurmConfig
from txi_backend.core import warning_table
from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import TuneResult

PAGE = Path(__file__).with_name("reference.md")
FLAGS = list(dict.fromkeys(flag for flags in options.PANELS.values() for flag in flags))
SECTIONS = {
    "server": ServerConfig,
    "server.kubernetes": KubernetesConfig,
    "server.slurm": SlurmConfig,
    "workload": WorkloadConfig,
    "load": LoadConfig,
}
FILES = {"report.json": Report, "tune.json": TuneResult, "requests.jsonl": Record, "samples.jsonl": Sample}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])


def field_docs(kind: type) -> dict[str, str]:
    """The docstring under each field of a class, which Python itself does not keep."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): str(after.value.value)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def commands(group: Any, path: str = "txi") -> Iterator[str]:
    common, settings_help = {"--config", "--set", "--json", "--help"}, {flag.help for flag in FLAGS}
    for name, command in group.commands.items():
        if command.hidden:
            continue
        if getattr(command, "commands", None):
            yield from commands(command, f"{path} {name}")
            continue
        own = [each for each in command.params if each.param_type_name == "option" and not each.hidden]
        own = [each for each in own if each.help not in settings_help and not common & set(each.opts)]
        yield f"### {path} {name}"
        yield " ".join(inspect.cleandoc(command.help).partition("\n\n")[0].split())
        if own:
            rows = [
                (
                    f"`{' '.join(filter(None, [next(o for o in each.opts if o[1] == '-'), each.metavar]))}`",
                    each.help or "",
                )
                for each in own
            ]
            yield table(["Option", "Meaning"], rows)


def setting(key: str, described: str | None, default: object, limit: int | None) -> tuple[str, str, str]:
    flags = [flag for flag in FLAGS if flag.key == key]
    meaning = flags[0].help if flags else described
    if not meaning:
        raise SystemExit(f"{key} is not described; give it a flag, or a docstring under its field")
    if flags and not flags[0].sets:
        meaning = f"With `false`: {meaning}"
    meaning += "".join(f" With `{flag.name}`: {flag.help}" for flag in flags[1:])
    if type(default) in (int, float, str) and default and "default" not in meaning.lower():
        meaning += f" Default {default:g}." if isinstance(default, float) else f" Default `{default}`."
    if limit:
        meaning += " At most a year." if limit == 365 * 86_400 else f" At most {limit:,}."
    spelled = ", ".join(f"`{' '.join(filter(None, [flag.name, flag.metavar]))}`" for flag in flags)
    return f"`{key.rpartition('.')[2]}`", spelled, meaning


def settings() -> Iterator[str]:
    headings = ["Key", "Flag", "Meaning"]
    top = [key for key in [*RunConfig.model_fields, "matrix"] if key not in SECTIONS]
    yield table(headings, [setting(key, field_docs(RunConfig).get(key), None, None) for key in top])
    for name, section in SECTIONS.items():
        docs, limits = field_docs(section), LIMITS.get(name, {})
        defaults = {key: field.default for key, field in section.model_fields.items()}
        defaults |= dict.fromkeys(["url", "name"] if section is ServerConfig else [])
        rows = [
            setting(f"{name}.{key}", docs.get(key), default, limits.get(key))
            for key, default in defaults.items()
            if f"{name}.{key}" not in SECTIONS
        ]
        yield f"### {name}"
        yield table(headings, rows) if any(row[1] for row in rows) else table(headings[::2], [r[::2] for r in rows])


def presets() -> str:
    def pairs(values: dict[str, Any]) -> str:
        return ", ".join(f"`{key}: {value}`" for key, value in values.items())

    rows = [
        (f"`{name}`", pairs(each.workload), pairs(each.load), f"`{','.join(each.slo)}`", each.unstreamed_slo or "")
        for name, each in PRESETS.items()
    ]
    rows = [(*row[:4], row[4] and f"`{row[4]}`") for row in rows]
    return table(["Preset", "Workload", "Load", "SLO", "SLO with `--no-stream`"], rows)


def structs_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        yield annotation
    for argument in get_args(annotation):
        yield from structs_in(argument)


def stored_fields(kind: type, path: str, seen: dict[type, str]) -> Iterator[tuple[str, str]]:
    """A row for each field that is described or has fields of its own, and one for all the others."""
    docs, plain, rows = field_docs(kind), [], []
    for field in msgspec.structs.fields(kind):
        inner, name = next(structs_in(field.type), None), f"{path}{field.encode_name}"
        meaning = re.sub(r"\bNone\b", "null", docs.get(field.name, ""))
        meaning = re.sub(r"(^|\. )null", r"\1Null", meaning)
        if inner in seen:
            rows.append((f"`{name}`", f"{meaning} It has the fields of `{seen[inner]}`."))
        elif inner:
            seen[inner] = name
            rows += [(f"`{name}`", meaning)] if meaning else []
            rows += stored_fields(inner, f"{name}.", seen)
        elif meaning:
            rows.append((f"`{name}`", meaning))
        else:
            plain.append(f"`{field.encode_name}`")
    if plain:
        yield f"`{path.removesuffix('.')}`" if path else "The top level", f"It has {', '.join(plain)}."
    yield from rows


def stored_files() -> Iterator[str]:
    seen: dict[type, str] = {}
    for name, kind in FILES.items():
        yield f"### {name}"
        yield table(["Field", "Holds"], stored_fields(kind, "", seen))


def page() -> str:
    parts = [
        "# Reference",
        "`make docs` writes this page from the code.",
        "[Commands](#commands) · [Settings](#settings) · [Presets](#presets) · [Warnings](#warnings) · "
        "[Stored files](#stored-files)",
        "## Commands",
        "Commands that launch or measure a server also take `-c FILE`, `--set KEY=VALUE` and the flags of the "
        "[settings](#settings) that they use. `txi COMMAND --help` lists them all.",
        *commands(typer.main.get_command(app)),
        "## Settings",
        "These are the keys of a [config](benchmark.md#the-config). A setting without a value is left to txi or the "
        f"engine. Times are in seconds, unless they have a unit. A run has at most {MOST_STAGES:,} stages.",
        *settings(),
        "## Presets",
        "Every preset's SLO also has `error_rate<1%`.",
        presets(),
        "## Warnings",
        warning_table.reference().strip(),
        "## Stored files",
        "These have format 1. Later releases may add fields, and rename or remove none. An undefined value is null. "
        "The last two files have one object per line; there, `stage` is an index into the report's `stages`, and "
        "times are seconds from that stage's start. [Results](results.md#the-figures) defines the figures.",
        *stored_files(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
