"""The grammar of a schema against its validator, where several subschemas describe one object."""

import itertools
import json
import random

import jsonschema
import llguidance
import pytest

from llamaroll.runtime.generate import guide, objects
from llamaroll.runtime.generate.schema import Schema

BYTES = llguidance.LLTokenizer("byte")
NAMES = "abc"


def spellings(value):
    """A grammar has one order for an object's keys, so this gives them all."""
    if not isinstance(value, dict):
        return [json.dumps(value, separators=(",", ":"))]
    members = [[f'"{key}":{each}' for each in spellings(part)] for key, part in value.items()]
    return ["{" + ",".join(order) + "}" for one in itertools.product(*members) for order in itertools.permutations(one)]


def writer(schema):
    rules = guide.rules_of(Schema("schema", schema))
    matcher = llguidance.LLMatcher(BYTES, f"start: {rules.strict}", log_level=0)

    def can_write(text):
        return matcher.validate_tokens([*text.encode(), BYTES.eos_token]) > len(text)

    return can_write, rules.exact


def random_schema(rng, definitions, listed, depth, *, inner=False):
    """Returns an object's schema. `listed` gains the names of its members, and under `o` those of the inner object."""
    made = {"type": "object"} if rng.random() < 0.7 else {}
    if names := rng.sample(NAMES, rng.randint(0, 2)):
        made["properties"] = {name: rng.choice([{"type": "integer"}, {"const": 1}, {"const": 2}, {}]) for name in names}
        made["required"] = [name for name in names if rng.random() < 0.4]
        listed.update(dict.fromkeys(names))
    if not inner and rng.random() < 0.25:
        made.setdefault("properties", {})["o"] = random_schema(
            rng, definitions, listed.setdefault("o", {}), min(depth, 1), inner=True
        )
    for key in rng.sample(["anyOf", "oneOf", "allOf", "$ref"], rng.choice([1, 1, 2]) if depth else 0):
        parts = [
            random_schema(rng, definitions, listed, rng.randrange(depth), inner=inner)
            for _ in range(1 + (key != "$ref"))
        ]
        if key == "$ref":
            definitions[name := f"d{len(definitions)}"] = parts[0]
        made[key] = f"#/$defs/{name}" if key == "$ref" else parts
    return dict(rng.sample(list(made.items()), len(made)))


def random_value(rng, listed):
    return {
        name: random_value(rng, inner) if name == "o" else rng.choice([1, 2])
        for name, inner in listed.items()
        if rng.random() < 0.6
    }


@pytest.mark.parametrize("seeds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_what_a_schema_allows_with_its_listed_properties_can_be_written(seeds):
    written = 0
    for seed in range(seeds):
        rng, definitions, listed = random.Random(seed), {}, {}
        schema = random_schema(rng, definitions, listed, 2) | {"$defs": definitions}
        values, validator = [random_value(rng, listed) for _ in range(20)], jsonschema.Draft202012Validator(schema)
        if not any(map(validator.is_valid, values)):
            continue
        can_write, exact = writer(schema)
        for value in values:
            valid, writable = validator.is_valid(value), any(map(can_write, spellings(value)))
            assert writable == valid or (writable and not exact), (seed, schema, value)
            written += valid
    assert written > 5 * seeds


def listing(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}} | more


TREE = listing("a") | {"properties": {"a": {}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
MANY = {"anyOf": [listing(f"k{i}", required=[f"k{i}"]) for i in range(100)]} | listing("a")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (listing("a", anyOf=[listing("b"), listing("c")]), '{"a":1,"c":2}', '{"a":1,"z":2}'),
        (listing("a", anyOf=[{"required": ["a"]}, {"required": ["b"]}]), '{"b":1}', '{"a":1,"z":2}'),
        ({"allOf": [listing("a"), listing("b")]}, '{"a":1,"b":2}', '{"a":1,"z":2}'),
        ({"anyOf": [listing("a", "b"), listing("c", "a")]}, '{"c":1,"a":2}', '{"z":1}'),
        ({"anyOf": [listing("a"), {"type": "object"}]}, '{"z":1}', "1"),
        (listing("a", additionalProperties=True), '{"a":1,"z":2}', '{"a":"x"}'),
        (listing("a") | {"if": {"required": ["a"]}, "then": listing("b")}, '{"a":1,"b":2}', '{"z":2}'),
        (TREE, '{"a":1,"next":{"next":{"a":2}}}', '{"next":{"next":{"z":2}}}'),
        ({"type": "array", "items": listing("a")}, '[{"a":1}]', '[{"z":1}]'),
        (MANY, '{"k99":1,"a":2}', '{"k99":1,"z":2}'),
    ],
)
def test_an_object_has_its_listed_properties_in_their_order_and_no_others(schema, good, bad):
    can_write, _ = writer(schema)
    assert (can_write(good), can_write(bad)) == (True, False)


def test_a_long_chain_of_references_is_closed():
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{(i + 1) % 400}"}}} for i in range(400)}
    copies = objects.closed({"$ref": "#/$defs/d0", "$defs": links})["$defs"].values()
    assert sum(each.get("additionalProperties") is False for each in copies) == 400


def test_a_large_unions_grammar_grows_like_the_union():
    assert len(guide.rules_of(Schema("schema", MANY)).strict) < 3 * len(json.dumps(MANY))
