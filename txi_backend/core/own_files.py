"""Tells txi's files from a user's files of the same name, by what they hold."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

MARKDOWN_MARK = "\n<!-- Written by txi -->\n"
"""Ends each Markdown file whose name txi chose."""

_LARGEST = 256 << 20
"""No report or export is larger, so a larger file is not read."""
_REPORT_KEYS = {"format", "valid", "stages"}
_TUNE_KEYS = {"format", "objective", "trials", "ended_by"}


def is_report(file: Path) -> bool:
    """Whether this is a run's report.json. A damaged one counts, so that its reader can say what is wrong with it."""
    if (keys := _keys(content := _content(file))) is not None:
        return keys >= _REPORT_KEYS
    has_records = file.is_file() and _content(file.with_name("requests.jsonl"), 9) == b'{"stage":'
    return has_records or _opens_with(content, "valid")


def is_tune(file: Path) -> bool:
    """Whether this is a tune's tune.json, whole or cut short."""
    keys = _keys(content := _content(file))
    return _opens_with(content, "model") if keys is None else keys >= _TUNE_KEYS


def is_page(file: Path) -> bool:
    return b"<title>txi: " in _content(file, 4096)


def is_saved_config(file: Path) -> bool:
    return bool(re.match(rb"format: \d+\n", _content(file, 32)))


def is_export(file: Path) -> bool:
    """Whether `txi report` or `txi history` wrote this file."""
    content = _content(file)
    if file.suffix == ".md":
        return content.endswith(MARKDOWN_MARK.encode())
    if file.suffix == ".csv":
        return content.startswith((b"run,model,engine,job,", b"setup,load,started_at,label,"))
    if file.name == "benchmark_report.json":  # Only the config beside it has keys of txi's own.
        content = _content(file.with_name("benchmark_config.json"))
    keys = _keys(content.partition(b"\n")[0]) or set()
    return keys >= _REPORT_KEYS or keys >= _TUNE_KEYS or keys == {"trends", "notes"} or b'"txi_method":' in content


def _content(file: Path, limit: int = _LARGEST) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(min(limit, file.stat().st_size))
    return b""


def _keys(content: bytes) -> set[str] | None:
    """The keys of a JSON object. Other JSON has none, and the result is None for what is not JSON."""
    try:
        return set(msgspec.json.decode(content, type=dict[str, msgspec.Raw]))
    except msgspec.ValidationError:
        return set()
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _opens_with(content: bytes, second_key: str) -> bool:
    return bool(re.match(rb'\{\s*"format":\s*\d+,\s*"%b"' % second_key.encode(), content))
