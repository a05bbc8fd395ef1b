"""llama.cpp's grammar lets the model write each number that a tool's schema allows. llama-server uses it too."""

import json

import pytest
from scripted import saying

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}


def arriving(model, schema, written):
    """Returns what the tool gets."""
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    options = {
        "tools": [{"function": {"name": "f", "parameters": parameters}}],
        "variables": {"enable_thinking": False},
    }
    (reply := model.chat(["Hi"], **options, **saying(model, call))).read()
    return reply.tool_calls[0].arguments["x"]


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (NUMBER, "1e-05"),
        (NUMBER, "6.02E+023"),
        (NUMBER, "0.30000000000000004"),
        (NUMBER, "0.00000000000000000012"),
        (INTEGER, "1234567890123456789"),
        (INTEGER | {"minimum": 0}, str(2**256 - 1)),
        (INTEGER | {"maximum": -1}, "-12345678901234567"),
        (INTEGER | {"minimum": 115}, "1024"),
        (INTEGER | {"minimum": 10**17}, str(10**18)),
        (INTEGER | {"maximum": 2**64 - 1}, "7"),
        (INTEGER | {"maximum": 1e30}, "7"),
        ({"type": "array"}, "[1e-05]"),
        ({"type": "array", "items": {"type": "string", "format": "time"}}, '["12:00:00.123456Z"]'),
    ],
)
def test_a_number_arrives_as_it_was_written(chatting, schema, written):
    assert arriving(chatting(architecture="mamba2"), schema, written) == json.loads(written)


@pytest.mark.slow
def test_each_integer_beyond_a_bound_arrives(chatting):
    model = chatting(architecture="mamba2")
    for bound in (7, 10, 15, 99, 105, 115, 290, 1005, 1015, 1100, 2115):
        for value in (bound, bound + 1, 10 * bound, 10 ** len(str(bound)), 2 * 10 ** len(str(bound)) + 1):
            assert arriving(model, INTEGER | {"minimum": bound}, value) == value
            assert arriving(model, INTEGER | {"maximum": -bound}, -value) == -value
