"""A reply that ends fits its schema, and so do a tool call's arguments, whatever the model would rather write."""

import contextlib
import http.server
import json
from collections import Counter
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import support
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted import saying

import llamaroll
from llamaroll import SchemaError
from llamaroll.runtime.generate.schema import Schema


def wanting(model, text):
    """The model writes `text` where it may. Elsewhere it leans towards closing what is open, and stops after a call."""
    closing = {model.tokenize(word, start=False)[0]: 5 for word in ('"', "]", "}", "<|im_end|>")}
    follow = saying(model, text, firmly=False)["logits_hook"]
    last, end = model.tokenize("</tool_call><|im_end|>", start=False)

    def hook(tokens, logits):
        follow(tokens, logits)
        logits[end] += 2000 * (tokens[-1] == last)

    return {"logits_hook": hook, "logit_bias": closing, "max_tokens": len(text) + 200}


def call_of(name, **arguments):
    words = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
    body = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in words.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "wish"),
    [
        ({"type": "number", "maximum": 1}, "85"),
        ({"type": "string", "pattern": r"^\d{5}$"}, '"http://a"'),
        ({"type": "integer", "multipleOf": 7}, "10"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 3}, "[1,1,2]"),
        ({"type": "string", "maxLength": 2001}, json.dumps("a" * 2010)),
        ({"enum": [f"value {i}" for i in range(10_000)]}, '"value x"'),
        ({"type": "string", "pattern": "^(?!a)[a-c]$"}, '"b"'),
        ({"type": "object", "minProperties": 2, "maxProperties": 2}, '{"a":1,"a":2}'),
        ({"type": "array", "items": [{"const": 1}, {"const": 2}], "minItems": 2, "maxItems": 2}, "[1,3]"),
    ],
    ids=["maximum", "pattern", "multipleOf", "uniqueItems", "maxLength", "enum", "lookahead", "keys", "draft 7"],
)
@pytest.mark.parametrize("chat", [False, True])
def test_a_model_that_wants_to_break_a_schema_cannot(chatting, schema, wish, chat):
    model = chatting(architecture="mamba2")
    if chat:
        reply = model.chat(["Hi"], schema=schema, **wanting(model, f"Hm.\n</think>\n\n{wish}"))
    else:
        reply = model.generate("Hi", schema=schema, **wanting(model, wish))
    jsonschema.validate(json.loads(reply.read()), schema, jsonschema.Draft7Validator)
    assert reply.finish == "end"


class Even(pydantic.BaseModel):
    number: Annotated[int, pydantic.Field(ge=0, le=9)]

    @pydantic.field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0
        return number


def test_a_pydantic_class_is_a_schema_with_its_validators(chatting):
    model = chatting()
    reply = model.generate("Hi", schema=Even, **wanting(model, '{"number":3}'))
    assert Even.model_validate_json(reply.read()).number in (0, 2, 4, 6, 8)


def test_what_can_never_fit_raises_and_joins_no_conversation(chatting):
    model, schema = chatting(), {"type": "array", "items": {"const": 1}, "minItems": 2, "uniqueItems": True}
    chat = llamaroll.Conversation(model.context(), variables={"enable_thinking": False})
    with pytest.raises(SchemaError, match="non-unique"):
        (reply := chat.reply("Hi", schema=schema, **wanting(model, "[1,1]"))).read()
    reply.read()
    assert len(chat.messages) == 1


def test_a_call_is_sampled_again_until_its_arguments_fit(chatting):
    def read(path: Literal["a.txt", "b.txt"], lines: int):
        """Reads a file."""

    model = chatting()
    words = "Hm.\n</think>\n\nI will read it.\n\n" + call_of("read", path="c.txt", lines=3)
    reply = model.chat(["Hi"], tools=[read], **wanting(model, words))
    assert "".join(reply).strip() == "I will read it."
    assert reply.tool_calls[0].arguments in ({"path": "a.txt", "lines": 3}, {"path": "b.txt", "lines": 3})


@pytest.mark.parametrize(
    ("schema", "wish", "kept"),
    [
        ({"type": "number", "multipleOf": 0.01}, "19.99", True),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "abc", True),
        (True, "1", True),
        ({"type": "string", "enum": ["Oslo", "Rome"]}, "東京", False),
        ({"type": "string", "enum": ["Oslo", "Rome"]}, "", False),
        ({"type": "number", "maximum": 1}, "2.50", False),
        ({"type": "number"}, "1e999", False),
        ({"type": "string", "format": "date"}, "tomorrow", False),
    ],
)
def test_a_fitting_argument_stays_and_another_does_not(chatting, schema, wish, kept):
    model, parameters = (
        chatting(),
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": schema}, "required": ["x"]}}},
    )
    options = {
        "tools": [{"function": {"name": "f", "parameters": parameters}}],
        "variables": {"enable_thinking": False},
    }
    reply = model.chat(["Hi"], **options, **wanting(model, call_of("f", x=wish)))
    with contextlib.suppress(SchemaError):
        reply.read()
    values = [call.arguments["x"] for call in reply.tool_calls]
    assert bool(reply._job.complaints) is not kept
    if kept:
        assert list(map(str, values)) == [wish]
    elif "enum" in schema:
        assert values in (["Oslo"], ["Rome"])
    else:
        assert not {"2.5", "inf", "tomorrow"} & set(map(str, values))


def test_an_object_gets_no_keys_that_its_schema_does_not_list(chatting):
    model, schema = chatting(), {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert json.loads(model.generate("Hi", schema=schema, **wanting(model, '{"a":1,"b":2}')).read()) == {"a": 1}


def test_a_model_that_chooses_whether_to_think_may_do_so(chatting):
    model = chatting("Qwen-Qwen3-0.6B")
    reply = model.chat(["Hi"], schema={"const": 1}, **saying(model, "<think>\nHm.\n</think>\n\n1"))
    assert (reply.read(), reply.reasoning) == ("1", "Hm.")


def test_a_member_of_a_union_is_mended_where_it_stands(chatting):
    model, kind = chatting(), pydantic.create_model("Made", pet=(Even | bool, ...))
    assert kind.model_validate_json(model.generate("Hi", schema=kind, **wanting(model, '{"pet":{"number":3}}')).read())


def test_a_reference_is_never_downloaded():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with support.serving(Handler) as address, pytest.raises(llamaroll.ArgumentError):
        Schema("schema", {"$ref": f"http://{address}/a.json"}).complaint("1", "1", 0)
    assert asked == []


Field = pydantic.Field
FIELDS = st.one_of(
    st.integers(0, 50).map(lambda most: (Annotated[int, Field(ge=0, le=most)], most + 35)),
    st.integers(2, 9).map(lambda step: (Annotated[int, Field(multiple_of=step)], step + 1)),
    st.floats(0.1, 1).map(lambda most: (Annotated[float, Field(gt=0, lt=round(most, 2))], 85)),
    st.integers(1, 5).map(lambda size: (Annotated[str, Field(pattern=rf"^\d{{{size}}}$")], "x" * size)),
    st.integers(1, 5).map(lambda size: (Annotated[str, Field(max_length=size)], "abcdefgh")),
    st.integers(2, 3).map(lambda size: (Annotated[set[int], Field(min_length=size)], [4] * size)),
    st.just((Literal["red", "blue"], "green")),
    st.just((Even, {"number": 3})),
    st.just((bool | None, True)),
)


@pytest.mark.parametrize("examples", [24, pytest.param(500, marks=pytest.mark.slow)])
def test_each_reply_and_each_call_validates_or_raises(chatting, examples):
    model, seen = chatting(), Counter()

    @settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.lists(FIELDS, min_size=1, max_size=3), st.booleans(), st.booleans())
    def run(fields, as_call, drafts):
        kind = pydantic.create_model("Made", **{f"f{i}": (each, ...) for i, (each, _) in enumerate(fields)})
        wish, schema = {f"f{i}": bad for i, (_, bad) in enumerate(fields)}, kind.model_json_schema()
        options = {"variables": {"enable_thinking": False}}
        options |= {"draft": llamaroll.PromptLookup(), "depth": 4} if drafts else {}
        if as_call:
            options |= {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}
        else:
            options["schema"] = kind
        reply = model.chat(["Hi"], **options, **wanting(model, call_of("f", **wish) if as_call else json.dumps(wish)))
        try:
            reply.read()
        except SchemaError:
            seen["call" if as_call else "reply", "raised"] += 1
            return
        seen["call" if as_call else "reply", reply.finish] += 1
        if reply.finish == "end" and as_call:
            jsonschema.validate(reply.tool_calls[0].arguments, schema)
        elif reply.finish == "end":
            kind.model_validate_json(reply.text)
        else:
            assert reply.tool_calls == []

    run()
    print(seen)
    assert seen["call", "end"]
    assert seen["reply", "end"]
