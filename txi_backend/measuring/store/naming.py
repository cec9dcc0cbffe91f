"""Gives variants short names: the user's own, or the settings in which they differ from each other."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from txi_backend.core.display import flatten, setting
from txi_backend.measuring.store.results import grouped

NAME = "name"
"""The key of a matrix case that holds its name. It is the only one of a variant's settings that changes nothing."""
DEFAULT = "default"

_BASELINE = "baseline"
"""The name of a variant that has settings of its own, but none of those that the others are named after."""
_LONGEST_NAME = 52
_LONGEST_VALUE = 28
_WITHOUT_KEY = ("server.engine", "server.model", "server.url", "server.name")
"""Settings whose values explain themselves."""
_LISTS = ("server.engine_args", "server.environment")
_FORMAT = re.compile(
    r"([-_.:](gguf|awq|gptq|bnb|onnx|ud|dynamic|quantized|(nv|mx)?(b?f|fp|int)\d\d?|\dbit|w\d+a\d+|[it]?q\d(_[a-z\d]{1,3})*))+$",
    re.IGNORECASE,
)

Parts = dict[str, str]
"""A variant's settings as text, by dotted name. A flag or a variable counts as a setting of its own."""


def short_names(variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """A name for each of these sets of settings. Variants that share the user's name are told apart after it."""
    names = [""] * len(variants)
    groups = grouped((settings.get(NAME), index) for index, settings in enumerate(variants))
    parts = [dict(_parts(settings)) for settings in variants]
    for given, indexes in groups.items():
        # A variant without a name is described by how it differs from all the others, named or not.
        rivals = indexes if given is not None else range(len(variants))
        differences = dict(zip(rivals, _differences([parts[index] for index in rivals]), strict=True))
        for index in indexes:
            names[index] = ", ".join(filter(None, [given and str(given), differences[index]])) or DEFAULT
    return names


def described(settings: Mapping[str, Any]) -> str:
    """Every setting that has a value, in full."""
    return ", ".join(f"{_key(key)}={value}" if value else _key(key) for key, value in _parts(settings))


def full_name(settings: Mapping[str, Any]) -> str:
    """A name that needs no other variants: the user's own, and every setting."""
    return ": ".join(filter(None, [settings.get(NAME), described(settings)])) or DEFAULT


def lasting_names(variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names by which a matrix's variants are found in its other runs. A user's own outlasts changed settings."""
    given = Counter(settings.get(NAME) for settings in variants)
    return [each[NAME] if NAME in each and given[each[NAME]] == 1 else full_name(each) for each in variants]


def model_family(model: str) -> str:
    """A model's name without its owner, its folder and the suffixes that name a format, such as `-Q4_K_M.gguf`."""
    return model if "://" in model else _FORMAT.sub("", _last_part(model)) or model


def short_values(values: Sequence[str]) -> list[str]:
    """Paths without their folders, and long texts without what they all share, as far as they stay distinct."""
    distinct = list(dict.fromkeys(values))
    short = distinct
    for shorten in (lambda texts: list(map(_last_part, texts))), _without_shared_ends:
        if len(set(shorter := shorten(short))) == len(distinct):
            short = shorter
    shortened = dict(zip(distinct, short, strict=True))
    return [shortened[value] for value in values]


def _parts(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in flatten(settings):
        if key in _LISTS and isinstance(value, list):
            for entry in _entries(list(map(str, value)), flags=key.endswith("args")):
                name, _, text = entry.partition("=")
                yield f"{key}[{name}", text
        elif key != NAME and value is not None:
            yield key, setting(value)


def _entries(words: list[str], *, flags: bool) -> list[str]:
    """The words as `NAME=value` or `NAME`. A flag takes the words that follow it."""
    entries: list[str] = []
    for word in words:
        if flags and entries and not re.match(r"--?[A-Za-z]", word):
            entries[-1] += f" {word}" if "=" in entries[-1] else f"={word}"
        else:
            entries.append(word)
    return entries


def _key(key: str) -> str:
    return key.partition("[")[2] or key.rpartition(".")[2]


def _differences(variants: list[Parts]) -> list[str]:
    """Each variant's settings that some other lacks. Where names get long, those that tell none apart are dropped."""
    columns: dict[str, list[str]] = {}
    keys = [key for key in dict.fromkeys(key for parts in variants for key in parts) if _varies(key, variants)]
    labels = Counter(map(_key, keys))
    for key in keys:
        texts = short_values([parts[key] for parts in variants if key in parts])
        values = iter(cut if len(set(cut := list(map(_cut, texts)))) == len(set(texts)) else texts)
        label = _key(key) if labels[_key(key)] == 1 else key.replace("[", ".")
        columns[key] = [_part(key, label, next(values)) if key in parts else "" for parts in variants]

    def names(kept: list[str]) -> list[str]:
        return [", ".join(filter(None, (columns[key][index] for key in kept))) for index in range(len(variants))]

    # Those that say most come first in a name, and are dropped last.
    keys.sort(key=lambda key: (key not in _WITHOUT_KEY, key.startswith(_LISTS)))
    full = names(keys)
    for key in reversed(list(keys)):
        if max(map(len, names(keys))) <= _LONGEST_NAME:
            break
        if len(set(names(rest := [other for other in keys if other != key]))) == len(set(full)) and rest:
            keys = rest
    return [name or (whole and _BASELINE) for name, whole in zip(names(keys), full, strict=True)]


def _varies(key: str, variants: list[Parts]) -> bool:
    return len({parts.get(key) for parts in variants}) > 1


def _part(key: str, label: str, value: str) -> str:
    return value if key in _WITHOUT_KEY else f"{label}={value}" if value else label


def _last_part(text: str) -> str:
    """The end of a path or of a Hub name, or a URL without its scheme. Any other text is left as it is."""
    if not re.fullmatch(r"[\w.~:@+/ -]+", text):
        return text
    return text.partition("://")[2] or text.rstrip("/").rpartition("/")[2] or text


def _without_shared_ends(texts: list[str]) -> list[str]:
    """Long texts without the words that all of them begin and end with: `Q8_0` and `Q4_K_M` of two GGUF files."""
    if len(texts) < 2 or max(map(len, texts)) <= _LONGEST_VALUE:
        return texts
    words = [re.findall(r"\w+|\W", text) for text in texts]
    start = len(commonprefix(words))  # noqa: RUF071 (These are lists of words, not paths.)
    end = len(commonprefix([each[start:][::-1] for each in words]))  # noqa: RUF071
    middles = ["".join(each[start : len(each) - end]).strip("-.:, ") for each in words]
    return [middle or text for middle, text in zip(middles, texts, strict=True)]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_VALUE - 1]}…{text[-20:]}"
