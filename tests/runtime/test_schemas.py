"""A reply that ends fits its schema, and so do a tool call's arguments, whatever the model would rather write."""

import contextlib
import http.server
import json
import re
import tracemalloc
from collections import Counter
from datetime import datetime, timedelta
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


CITY = {"anyOf": [{"type": "string", "enum": ["Oslo", "Rome"]}, {"type": "integer"}]}
"""llama.cpp's grammar would keep to an enum that stood alone."""


@pytest.mark.parametrize(
    ("schema", "wish", "kept"),
    [
        ({"type": "number", "multipleOf": 0.01}, "19.99", True),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "abc", True),
        (True, "1", True),
        (CITY, "東京", False),
        (CITY, "", False),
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
    assert bool(reply._job.complaints) is not (kept or "enum" in schema)  # The grammar itself keeps to an enum.
    if kept:
        assert list(map(str, values)) == [wish]
    elif schema is CITY:
        assert values in (["Oslo"], ["Rome"])
    else:
        assert not {"2.5", "inf", "tomorrow"} & set(map(str, values))


def called(model, parameters, **wish):
    tool = parameters if callable(parameters) else {"function": {"name": "f", "parameters": parameters}}
    options = {"tools": [tool], "variables": {"enable_thinking": False}}
    (reply := model.chat(["Hi"], **options, **wanting(model, call_of("f", **wish)))).read()
    return reply.tool_calls[0].arguments


def taking(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


@pytest.mark.parametrize(
    ("schema", "wish", "fitting"),
    [
        ({"pattern": "^[0-9]+$"}, "12\n", "12"),
        ({"pattern": "^[0-9]{3}$"}, "abc", "[0-9]{3}"),
        ({"pattern": r"^\d[\d.]$"}, "\u0665\u0665", "[0-9][0-9.]"),
        ({"pattern": r"^[$]\$$"}, "$$", r"\$\$"),
        ({"format": "date"}, "2023-02-29", "2023-02-2[0-8]"),
        ({"format": "date"}, "2024-02-29", "2024-02-29"),
        ({"format": "time"}, "noon", r"\d\d:\d\d:\d\d.+"),
        ({"format": "date-time"}, "2024-03-01T12:00:00.123456Z", "2024-03-01T12:00:00.123456Z"),
        ({"format": "uuid"}, "none", "[-0-9a-fA-F]{36}"),
        ({"format": "duration"}, "an hour", "-?P.+"),
        ({"format": "uri"}, "https://a.example/b?c=%20#d", r"https://a.example/b\?c=%20#d"),
        ({"enum": ["", "yes"]}, "no", "|yes"),
        ({"format": "no such format"}, "x", "x"),
    ],
)
def test_a_string_in_a_call_is_led_to_its_pattern_or_format(chatting, schema, wish, fitting):
    assert re.fullmatch(fitting, called(chatting(), taking({"type": "string"} | schema), x=wish)["x"])


def test_a_typed_function_gets_a_datetime(chatting):
    def f(y: timedelta | None, x: datetime):
        """Waits."""

    found = called(chatting(), f, y="PT1.5S", x="tomorrow at noon")
    assert datetime.fromisoformat(found["x"].upper()).tzinfo and found["y"] == "PT1.5S"


def test_a_line_break_at_the_end_of_a_key_does_not_match_a_pattern():
    schema = Schema("schema", {"patternProperties": {"^a$": {}}, "additionalProperties": False})
    assert [bool(schema.complaint(text, text, 0)) for text in ('{"a":1}', '{"a\\n":1}')] == [False, True]


@pytest.mark.parametrize(
    ("schema", "wish"),
    [
        ({"type": "number"}, "1e-05"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "2.5e-05"),
        ({"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "null"}]}, "6.02E+23"),
        ({"type": "number", "multipleOf": 0.5}, "1e2"),
        ({"type": "string"}, r'"caf\u00e9 \ud83d\ude00"'),
    ],
)
def test_a_value_arrives_as_it_was_written(chatting, schema, wish):
    model = chatting()
    assert model.generate("Hi", schema=schema, **wanting(model, wish)).read_value() == json.loads(wish)


@pytest.mark.parametrize("bounds", [{}, {"minimum": 0, "maximum": 5000}])
def test_an_integer_may_have_an_exponent_and_is_still_an_integer(chatting, bounds):
    model, integer = chatting(), {"type": "integer"} | bounds
    schema = {"type": "array", "prefixItems": [integer, {"anyOf": [{"type": "null"}, integer]}, {"type": "number"}]}
    found = model.generate("Hi", schema=schema, **wanting(model, "[1e3,2.5e2,1e3]")).read_value()
    assert repr(found) == "[1000, 250, 1000.0]"
    assert repr(called(model, taking(integer), x="1e3")) == "{'x': 1000}"
    assert type(called(model, taking(integer), x="2.5")["x"]) is int


def test_a_model_that_never_ends_a_number_is_held_to_its_bounds(chatting):
    model = chatting()
    ones = {model.tokenize("1", start=False)[0]: 100, model.tokenize("<|im_end|>", start=False)[0]: 50}
    reply = model.generate(
        [5], schema={"type": "integer", "minimum": 0, "maximum": 120}, logit_bias=ones, max_tokens=200
    )
    assert list(reply) == ["1", "1", "1"]


@pytest.mark.parametrize("verified", [False, True])
@pytest.mark.parametrize("seeds", [30, pytest.param(400, marks=pytest.mark.slow)])
def test_a_model_that_writes_any_numbers_ends_with_fitting_ones(chatting, verified, seeds):
    """Some of its tokens hold the start or the end of a number, and what stands beside it."""
    words = ["\u2581-", "\u25811", ",-", ",2", "0,", "5]", "e-", "[1", "12"]
    model = chatting(architecture="mamba2", words=words)
    likely = [model.tokenize(each.replace("\u2581", " "), start=False)[0] for each in [*words, *"0125.e, ]-"]]
    items = [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "integer", "minimum": 100, "maximum": 200}]
    schema = {"type": "array", "prefixItems": items * 2, "items": False, "minItems": 4}

    def hook(_, logits):
        logits[:], logits[likely] = -20, 0

    for seed in range(seeds):
        verdicts = iter([False] * 3 + [True])
        options = {"verify": lambda _, verdicts=verdicts: next(verdicts)} if verified else {}
        reply = model.generate([5], schema=schema, logits_hook=hook, temperature=1, seed=seed, **options)
        jsonschema.validate(json.loads(reply.read()), schema)


def test_a_complaint_names_the_place_of_a_number_in_any_spelling_and_of_a_repeated_key():
    for schema, text, place in [
        ({"items": {"maximum": 1}}, "[10e0, 1]", range(1, 5)),
        ({"items": {"items": {"maximum": 1}}}, "[[1], [1.50]]", range(7, 11)),
        ({"minProperties": 2}, '{"a":1,"a":2}', range(8, 9)),
    ]:
        assert Schema("schema", schema).complaint(text, text, 0).places == [place]


def test_a_number_out_of_bounds_is_never_shown_and_spoils_no_other(chatting):
    model, schema = (
        chatting(),
        {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "maxItems": 3},
    )
    reply = model.generate("Hi", schema=schema, **wanting(model, "[0.5,1e-05,85]"))
    pieces = list(reply)
    assert (pieces[:4], json.loads("".join(pieces))) == (list("[0.5"), reply.read_value())
    assert reply.read_value()[:2] == [0.5, 1e-05] and 0 <= reply.read_value()[2] <= 1


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "x", "strict": True, "schema": {"const": 7}},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}},
        {"type": "json_schema", "name": "x", "description": "y", "schema": {"const": 7}},
    ],
)
def test_openais_wrappers_stand_for_their_schema(chatting, wrapped):
    model = chatting()
    assert model.generate("Hi", schema=wrapped, **wanting(model, "3")).read() == "7"


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_call_has_the_properties_of_all_members(chatting, union):
    branches = [{"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab"]
    mixed = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"], union: branches}
    assert called(chatting(), mixed, id=1, b=2) == {"id": 1, "b": 2}
    derived = {"$ref": "#/$defs/base", "$defs": {"base": mixed}, "properties": {"c": {"type": "integer"}}}
    assert called(chatting(), derived, id=1, b=2, c=3) == {"id": 1, "b": 2, "c": 3}
    assert called(chatting(), taking(mixed), x={"id": 1, "b": 2}) == {"x": {"id": 1, "b": 2}}


def test_a_value_is_parsed_and_a_cut_text_has_none(chatting):
    model = chatting()
    assert model.chat(["Hi"], schema=Even, **wanting(model, 'Hm.\n</think>\n\n{"number":4}')).read_value() == Even(
        number=4
    )
    with pytest.raises(SchemaError, match=r"cut short.*max_tokens"):
        model.generate("Hi", schema={"type": "integer"}, **wanting(model, "1234") | {"max_tokens": 2}).read_value()
    with pytest.raises(llamaroll.ArgumentError, match="Pass `schema`"):
        model.generate("Hi").read_value()


def test_a_chat_runs_to_its_end(chatting):
    model = chatting(architecture="mamba2")

    def script():
        return {"logits_hook": saying(model, "a" * 300 + "\n</think>\n\nYes.")["logits_hook"]}

    assert model.chat(["Hi"], **script()).read() == "Yes."
    assert llamaroll.Conversation(model.context()).reply("Hi", **script()).read() == "Yes."
    assert model.generate("Hi", max_tokens=None, **script()).read().endswith("Yes.")
    assert model.generate("Hi", **script()).read() == "a" * 256


@pytest.mark.parametrize("thinking", ["Hm.\n</think>\n\n", None])
@pytest.mark.parametrize(
    ("form", "wish", "fitting"),
    [
        ({"choices": ["yes", "yes, sir", " no"]}, "yes, sir", "yes, sir"),
        ({"choices": ["yes", " no"]}, " no", " no"),
        ({"choices": ['12"', "é/\\"]}, "maybe", r'12"|é/\\'),
        ({"regex": r"^\d{3}/[a-c]$"}, "12x", "12[0-9]/[a-c]"),
        ({"regex": re.compile("ab", re.IGNORECASE)}, "aB", "aB"),
    ],
)
def test_choices_and_a_regex_limit_the_answer(chatting, form, wish, fitting, thinking):
    model = chatting()
    if thinking:
        reply = model.chat(["Hi"], **form, **wanting(model, thinking + wish))
    else:
        reply = model.generate("Hi", **form, **wanting(model, wish))
    assert re.fullmatch(fitting, reply.read()) and reply.finish == "end"


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": nested(150, taking)}, "100 levels"),
        ({"schema": nested(150, lambda each: {"items": each})}, "100 levels"),
        ({"tools": [{"function": {"name": "f", "parameters": nested(150, taking)}}]}, "100 levels"),
        (
            {"schema": {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(400)}}},
            "1000 levels",
        ),
        ({"variables": nested(500, taking)}, "100 levels"),
        ({"schema": {"name": "x", "strict": True}}, "without a schema"),
        ({"regex": "("}, "not a regular expression"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"choices": "yes"}, "list"),
        ({"choices": []}, "list"),
        ({"choices": ["a"], "regex": "a"}, "only one"),
        ({"verify": 1}, "function"),
    ],
)
def test_a_bad_form_is_refused(chatting, options, message):
    with pytest.raises(llamaroll.ArgumentError, match=message):
        chatting().chat(["Hi"], **options)


@pytest.mark.parametrize("key", ["items", "not", "additionalProperties"])
def test_a_schema_at_the_limit_is_taken(key):
    assert Schema("schema", nested(99, lambda each: {key: each})).json


@pytest.mark.parametrize(("role", "count"), [("user", 1), ("assistant", 1), ("user", 100)])
def test_a_huge_chat_is_refused_before_it_is_copied_many_times(chatting, role, count):
    model, size = chatting(context_length=1024), 2_000_000
    model.chat(["Hi"])
    messages = ["Hi", *[{"role": role, "content": "<" * (size // count)}] * count, "Hi"]
    for start in (model.chat, lambda each: llamaroll.Conversation(model.context(), each).reply()):
        tracemalloc.start()
        with pytest.raises(llamaroll.ContextFullError, match="1024 tokens"):
            start(messages)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * size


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
