"""Tool calls whose pieces are numbered oddly, and tools whose parameters are no JSON Schema."""

import json

import pytest

from txi_backend.measuring.load.reply_checks import check_reply
from txi_backend.protocols.expectations import expectation_of
from txi_backend.protocols.tool_calls import joined_calls

A, B = '{"port": "Brest"}', '{"port": "Cork"}'
TWO, ONE = [("tide", A), ("tide", B)], [("tide", A)]

# Each piece is an index, an id, a name and some arguments.
STREAMS = {
    "interleaved": ([(0, "a", "tide", ""), (1, "b", "tide", B[:3]), (0, None, None, A), (1, None, None, B[3:])], TWO),
    "one index": ([(0, "a", "tide", A), (0, "b", "tide", B)], TWO),
    "one index, in pieces": ([(0, "a", "tide", ""), (0, None, None, A), (0, "b", "tide", ""), (0, "", "", B)], TWO),
    "one index, interleaved": ([(0, "a", "tide", ""), (0, "b", "tide", ""), (0, "a", None, A), (0, "b", None, B)], TWO),
    "one index and no id": ([(0, None, "tide", A), (0, None, "tide", ""), (0, None, None, B)], TWO),
    "one id": ([(0, "0", "tide", ""), (1, "0", "tide", ""), (0, "0", None, A), (1, "0", None, B)], TWO),
    "no index": ([(None, "a", "tide", A[:4]), (None, None, None, A[4:]), (None, "b", "tide", B)], TWO),
    "an index per piece": ([(0, "a", "tide", ""), (1, None, None, A[:4]), (2, None, None, A[4:])], ONE),
    "an id per piece": ([(0, "a", "tide", A[:4]), (0, "b", None, A[4:8]), (0, "c", "tide", A[8:])], ONE),
    "the name in each piece": ([(0, "a", "tide", ""), (0, "a", "tide", A[:4]), (0, "a", "tide", A[4:])], ONE),
    "the name again at the end": ([(0, "a", "tide", A), (0, "a", "tide", "")], ONE),
    "the name in pieces": ([(0, "a", None, ""), (0, None, "ti", ""), (0, None, "de", ""), (0, None, None, A)], ONE),
    "two calls without arguments": ([(0, "a", "now", ""), (0, "b", "now", "")], [("now", "")] * 2),
    "the model's own second object": ([(0, "a", "tide", A), (0, None, None, B)], [("tide", A + B)]),
    "a call that breaks off": ([(0, "a", "tide", A[:4]), (0, "b", "tide", B)], [("tide", A[:4]), ("tide", B)]),
}


@pytest.mark.parametrize(("pieces", "expected"), STREAMS.values(), ids=STREAMS)
def test_pieces_are_joined_into_the_calls_that_were_made(pieces, expected):
    given = [{"index": index, "id": id, "function": {"name": name, "arguments": a}} for index, id, name, a in pieces]
    assert [tuple(call["function"].values()) for call in joined_calls(given)] == expected


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}


@pytest.mark.parametrize(
    ("described", "verdict"),
    [
        ({"parameters": {"port": {"type": "str", "description": "Its name"}}}, "unchecked"),
        ({"parameters": {"port": "str"}}, "unchecked"),
        ({"parameters": {"port": {"type": "string"}, "items": {"type": "string"}}}, "unchecked"),
        ({"parameters": {"type": "object", "port": {"type": "string"}}}, "unchecked"),
        ({"parameters": SCHEMA | {"type": "dict"}}, "unchecked"),
        ({"parameters": [{"name": "port", "type": "str"}]}, "unchecked"),
        ({"required_parameters": [{"name": "port", "type": "STRING"}]}, "unchecked"),
        ({"input_schema": SCHEMA}, "wrong_schema"),
        ({"parameters": SCHEMA | {"propertyOrdering": ["port"]}}, "wrong_schema"),
        ({"parameters": {"type": "object", "description": "Anything"}}, "valid"),
        ({}, "valid"),
    ],
)
def test_a_call_is_valid_only_by_a_schema_that_could_refuse_it(described, verdict):
    expects = expectation_of({"tools": [{"type": "function", "function": {"name": "tide", **described}}]}, False)
    assert check_reply(expects, "", [{"function": {"name": "tide", "arguments": '{"port": 7}'}}])[0] == verdict


def test_an_example_in_place_of_a_replys_schema_checks_nothing():
    expects = expectation_of({"guided_json": {"port": "string"}}, False)
    assert check_reply(expects, json.dumps({"port": 7}), None)[0] == "unchecked"
