"""Reads YAML 1.2, except that a date, and a number that may be an id, stay text."""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from txi_backend.errors import InputError

_STAYS_TEXT = re.compile(r"[-+]?(0[\dbox_]\w*|\d+[eE]\d+)|\d{4}-\d.*|=|[-+]?\.(?i:inf|nan)").fullmatch
"""Such as the commits `0123456` and `1234e56`. JSON has no place for `.inf` and `.nan`."""


class _Constructor(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, ScalarNode) and _STAYS_TEXT(node.value):
            return node.value
        return super().construct_object(node, deep)


def load_yaml(text: str, name: object) -> Any:
    """Raises `InputError` with the line, but never with a value, which may be a secret."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.composer.warn_double_anchors = False  # The warning would quote the line.
    try:
        return reader.load(text)
    except MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem
        if isinstance(error, DuplicateKeyError):
            problem = f"{text[mark.index :].partition(':')[0].strip()!r} is given twice"
        raise InputError(f"{name}{f', line {mark.line + 1}' if mark else ''}: {problem}; fix the YAML there") from None
    except (YAMLError, TypeError, KeyError, AssertionError) as error:
        raise InputError(f"{name} cannot be read: {str(error).splitlines()[0]}; fix the file") from None
