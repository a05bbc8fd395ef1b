"""Rewrites a schema's objects for the two grammars, where several subschemas describe one object.

`$ref`, `allOf`, `anyOf` and `oneOf` let a schema list an object's properties in several places, which this module calls
its members. Each member must leave room for the properties of the others.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from llamaroll.runtime.generate.schema import changed

Node = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_LISTS = ("allOf", *_UNIONS)
_OPENERS = ("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames", "minProperties")
_SHAPING = {
    *_OPENERS,
    "properties",
    "required",
    "dependentRequired",
    "dependencies",
    "const",
    "enum",
    "items",
    "prefixItems",
    "contains",
}
_MOST_SHARING = 16
"""The branches of a larger union do not get each other's properties, since the grammar would grow with the square."""
_MOST_COPIES = 4096


class _Document:
    def __init__(self, root: Node) -> None:
        import referencing.jsonschema

        resource = referencing.jsonschema.DRAFT202012.create_resource(root)
        self._resolver = referencing.Registry().resolver_with_root(resource)

    def target(self, schema: Node) -> Node | None:
        """The validator reports a reference that leads nowhere."""
        with suppress(Exception):
            if "$ref" in schema and isinstance(found := self._resolver.lookup(schema["$ref"]).contents, dict):
                return found
        return None

    def members(self, schemas: Iterable[Any], *, certain: bool = False) -> list[Node]:
        """Return the schemas, and those that may apply to the same value, or with `certain` those that always do."""
        found: dict[int, Node] = {}
        stack = list(schemas)[::-1]
        while stack:
            if isinstance(each := stack.pop(), dict) and id(each) not in found:
                found[id(each)] = each
                more = [self.target(each), *each.get("allOf", ())]
                if not certain:
                    more += [branch for key in _UNIONS for branch in each.get(key, ())]
                    more += [*map(each.get, ("if", "then", "else")), *_dict(each, "dependentSchemas").values()]
                    more += _dict(each, "dependencies").values()
                stack += more[::-1]
        return list(found.values())


def _dict(schema: Node, key: str) -> Node:
    return found if isinstance(found := schema.get(key), dict) else {}


def _names(members: list[Node]) -> list[str]:
    found: list[str] = []
    for each in members:
        lists = [
            each.get("required"),
            *_dict(each, "dependentRequired").values(),
            *_dict(each, "dependencies").values(),
        ]
        values = [each.get("const"), *each.get("enum", ())]
        found += _dict(each, "properties")
        found += [name for names in lists if isinstance(names, list) for name in names]
        found += [name for value in values if isinstance(value, dict) for name in value]
    return list(dict.fromkeys(found))


def _at_key(members: list[Node], name: str | None) -> Iterable[Any]:
    """Yield the subschemas that may describe a property. None stands for any property."""
    for each in members:
        listed = _dict(each, "properties")
        yield from listed.values() if name is None else [listed.get(name)]
        yield from _dict(each, "patternProperties").values()
        yield None if name in listed else each.get("additionalProperties")


def _in_array(members: list[Node]) -> Iterable[Any]:
    for each in members:
        for key in ("items", "prefixItems", "contains"):
            yield from found if isinstance(found := each.get(key), list) else [found]


class _Closer(_Document):
    def __init__(self, root: Node) -> None:
        super().__init__(root)
        self._root = root
        self._names: dict[tuple[object, ...], str] = {}
        """What a reference leads to is closed anew for each set of members that it is used among."""
        self._waiting: list[tuple[str, Node, list[Node], bool]] = []

    def root(self) -> Node:
        made: Node = self.value(self._root, [self._root])
        copies = {}
        while self._waiting:  # References can form a chain that is too long for recursion.
            name, target, members, listed = self._waiting.pop()
            copy = self.member(target, members, listed=listed)
            copies[name] = {key: each for key, each in copy.items() if key not in ("$id", "$anchor", "$defs")}
        return made | {"$defs": _dict(made, "$defs") | copies} if copies else made

    def value(self, schema: Any, describing: Iterable[Any]) -> Any:
        """`describing` are all the subschemas of the same value."""
        return self.member(schema, self.members(describing), listed=False)

    def member(self, schema: Any, members: list[Node], *, listed: bool) -> Any:
        """`listed` tells whether a member around this one lists properties."""
        if not isinstance(schema, dict):
            return schema
        made, properties = dict(schema), _dict(schema, "properties")
        listed = listed or bool(properties)
        if properties:
            made["properties"] = {name: self.value(each, _at_key(members, name)) for name, each in properties.items()}
        if _dict(schema, "additionalProperties"):
            made["additionalProperties"] = self.value(schema["additionalProperties"], _at_key(members, None))
        for key in schema.keys() & {"items", "prefixItems"}:
            items = schema[key] if isinstance(schema[key], list) else [schema[key]]
            items = [self.value(each, _in_array(members)) for each in items]
            made[key] = items if isinstance(schema[key], list) else items[0]
        for key in schema.keys() & _LISTS:
            groups = self._groups(schema[key], members) if key in _UNIONS else [members] * len(schema[key])
            made[key] = [self.member(*each, listed=listed) for each in zip(schema[key], groups, strict=True)]
        if (target := self.target(schema)) is not None and len(self._names) < _MOST_COPIES:
            made["$ref"] = f"#/$defs/{self._copy(target, members, listed=listed)}"
        # The members inside close the object, if there are any. That keeps each branch's own order of properties.
        if listed and not schema.keys() & {"$ref", "additionalProperties", *_LISTS} and _may_close(members):
            others = {name: True for name in _names(members) if name not in properties}
            made |= {"properties": _dict(made, "properties") | others, "additionalProperties": False}
        return made

    def _groups(self, branches: list[Any], members: list[Node]) -> list[list[Node]]:
        if len(branches) <= _MOST_SHARING:
            return [members] * len(branches)
        inside = set(map(id, self.members(branches)))
        outside = [each for each in members if id(each) not in inside]
        return [outside + self.members([branch]) for branch in branches]

    def _copy(self, target: Node, members: list[Node], *, listed: bool) -> str:
        members = [each for each in members if each.keys() & _SHAPING]
        if (key := (id(target), listed, *map(id, members))) not in self._names:
            name = f"closed{len(self._names)}"
            while name in _dict(self._root, "$defs"):
                name += "_"
            self._names[key] = name
            self._waiting.append((name, target, members, listed))
        return self._names[key]


def _may_close(members: list[Node]) -> bool:
    return all(each.get(key, False) is False for each in members for key in _OPENERS)


def depth(schema: Node) -> int:
    """Return how many levels of JSON a reader descends who follows each reference once. A reference counts as three."""
    document, seen, deepest = _Document(schema), set[int](), 0
    stack: list[tuple[Any, int]] = [({key: schema[key] for key in schema if key not in ("$defs", "definitions")}, 1)]
    while stack:
        each, level = stack.pop()
        if isinstance(each, dict | list) and id(each) not in seen:
            seen.add(id(each))
            deepest = max(deepest, level)
            stack += [(part, level + 1) for part in reversed(each.values() if isinstance(each, dict) else each)]
            stack += [(document.target(each), level + 3)] if isinstance(each, dict) else []
    return deepest


def closed(schema: Node) -> Node:
    """Return the schema for llguidance, in which an object that lists properties has no others.

    That is what a caller expects, although the standard would allow them.
    """
    return _Closer(schema).root()


def merged(parameters: Node) -> Node:
    """Return a tool's parameters for llama.cpp, which reads only one member of an object, and no union at the top.

    The object gets the properties of all its members. That allows too much, which the validator then refuses.
    """
    document = _Document(parameters)

    def merge(schema: Node, *, top: bool = False) -> Node:
        if not (schema.keys() & {"$ref", *_LISTS} and (top or schema.get("properties"))):
            return schema
        members, certain = document.members([schema]), document.members([schema], certain=True)
        required = [name for each in certain if isinstance(each.get("required"), list) for name in each["required"]]
        properties = {}
        for name in _names(members):
            found = [each["properties"][name] for each in members if _dict(each, "properties").get(name)]
            nested = sum(bool(each.get("properties")) for each in document.members(found)) > 1
            properties[name] = {"anyOf": found + [{"type": "object"}] * nested} if found[1:] else [*found, {}][0]
        made: Node = {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}
        if not _may_close(members):
            made["additionalProperties"] = True
        others = [each for each in members if each.get("type", "object") not in ("object", ["object"])]
        scalars = [{"type": each["type"]} for each in others if not top]
        kept = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        return kept | ({"anyOf": [made, *scalars]} if scalars else made)

    return dict(changed(merge(parameters, top=True), merge))
