"""The table of warnings holds exactly the codes that the source can give."""

import ast
from functools import cache
from pathlib import Path

import pytest

import txi_backend
from txi_backend.core.types import Notice
from txi_backend.core.warning_table import WARNINGS, Effect, reference

ROWS = [row for rows in WARNINGS.values() for row in rows]
LIVE = {row.code for row in ROWS if not row.retired}


def codes_given(sources):
    """The codes of every `Notice(...)`, also where a function passes on its parameter `code`."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    places, passed_on = {"Notice": 0}, set()
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        names = [argument.arg for argument in function.args.args if argument.arg != "self"]
        calls = [node for node in ast.walk(function) if called(node) == "Notice"] if "code" in names else []
        if calls:
            places[function.name] = names.index("code")
            passed_on |= {call.args[0] for call in calls if getattr(call.args[0], "id", None) == "code"}
    codes = set()
    for call in (node for node in nodes if called(node) in places):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "code"]
        given = named[0] if named else call.args[places[called(call)]]
        codes |= set() if given in passed_on else literals(given)
    return codes


def called(node):
    return isinstance(node, ast.Call) and (getattr(node.func, "id", None) or getattr(node.func, "attr", None))


def literals(node):
    if isinstance(node, ast.IfExp):
        return literals(node.body) | literals(node.orelse)
    assert isinstance(node, ast.Constant), f"write the code of a Notice as a string, and not as {ast.unparse(node)}"
    return {node.value}


@cache
def in_the_source():
    texts = [file.read_text() for file in Path(txi_backend.__file__).parent.rglob("*.py")]
    # Parsing every module would take a second. A caller of a function that passes a code on must name that function.
    passing = [
        node.name
        for text in texts
        if "Notice(code" in text or "Notice(\n" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef) and any(argument.arg == "code" for argument in node.args.args)
    ]
    return codes_given(text for text in texts if any(f"{name}(" in text for name in ["Notice", *passing]))


def test_every_code_that_the_source_gives_has_a_row():
    assert in_the_source() - LIVE == set(), "add these to txi_backend/core/warning_table.py"


def test_every_live_row_is_given_somewhere():
    assert LIVE - in_the_source() == set(), "mark these retired, or move them to another row's `formerly`"


def test_the_scan_sees_codes_that_are_chosen_or_passed_on():
    source = "def warn(self, text, code): Notice(code, text)\nx.warn('t', 'a')\nNotice('b' if y else 'c', '')"
    assert codes_given([source]) == {"a", "b", "c"}
    with pytest.raises(AssertionError, match="as a string"):
        codes_given(["Notice(CODES[0], '')"])


def test_no_code_is_in_the_table_twice():
    codes = [code for row in ROWS for code in (row.code, *row.formerly)]
    assert len(codes) == len(set(codes))


def test_a_stored_code_has_the_effect_of_the_one_that_replaced_it():
    assert Notice("prefix_cache_risk", "").effect is Notice("prefix_cache", "").effect is Effect.SKEWS
    assert Notice("from_a_newer_txi", "").effect is Effect.NONE


def test_the_reference_lists_each_live_code_once():
    listed = [line.split("`")[1] for line in reference().splitlines() if line.startswith("| `")]
    assert sorted(listed) == sorted(LIVE)
