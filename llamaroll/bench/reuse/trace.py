"""Reads a trace of an agent, in the format of github.com/callanjfox/kv-cache-tester. It holds lengths, and no text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamaroll._errors import LlamarollError

MOST_MIB = 256
MOST_REQUESTS = 10_000
MOST_CONTEXT = 1 << 20
"""The tokens of one prompt and its reply."""
MOST_NEW_TOKENS = 20_000_000
"""The tokens of a trace that no cache could serve."""

_BLOCK = 64
_MOST_SECONDS = 10**10
_CLOCK_ROUNDING = 1e-3


@dataclass(frozen=True)
class Request:
    seconds: float
    prompt: int
    reply: int
    blocks: tuple[int, ...]
    """The id of each block at the start of the prompt. Equal ids stand for equal tokens."""


@dataclass(frozen=True)
class Trace:
    name: str
    block_size: int
    requests: tuple[Request, ...]
    """Those of the agent and of its sub-agents, in the order of their times."""

    @property
    def context(self) -> int:
        return max(each.prompt + each.reply for each in self.requests)

    @property
    def new_tokens(self) -> int:
        blocks = {block for each in self.requests for block in each.blocks}
        rest = sum(max(0, each.prompt - len(each.blocks) * self.block_size) + each.reply for each in self.requests)
        return len(blocks) * self.block_size + rest


def read(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            data = file.read((MOST_MIB << 20) + 1)
        if len(data) > MOST_MIB << 20:
            raise ValueError(f"the file is larger than the limit of {MOST_MIB} MiB")
        return _trace(path.name, json.loads(data))
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise LlamarollError(f"cannot replay {path}: {cause}. See the format of a trace in docs/formats.md.")


def _trace(name: str, top: object) -> Trace:
    if not isinstance(top, dict):
        raise ValueError(f"it holds {_shown(top)}, not one JSON object with `requests`")
    block_size = _whole({"block_size": _BLOCK} | top, "block_size", "", least=1)
    requests = sorted(_requests(top, "", block_size), key=lambda each: each.seconds)
    if not requests:
        raise ValueError("it has no request with a prompt")
    if len(requests) > MOST_REQUESTS:
        raise ValueError(f"it has {len(requests):,} requests, and the limit is {MOST_REQUESTS:,}")
    trace = Trace(name, block_size, tuple(requests))
    if trace.new_tokens > MOST_NEW_TOKENS:
        raise ValueError(f"it has {trace.new_tokens:,} new tokens, and the limit is {MOST_NEW_TOKENS:,}")
    return trace


def _requests(agent: dict[str, Any], place: str, block_size: int) -> Iterator[Request]:
    for index, entry in enumerate(_list(agent, "requests", place)):
        if not isinstance(entry, dict):
            raise ValueError(f"{place}requests[{index}] is {_shown(entry)}, not an object")
        here = f"{place}requests[{index}]."
        kind, seconds = entry.get("type", "subagent" if "requests" in entry else "n"), _field(entry, "t", here)
        if type(seconds) not in (int, float) or not abs(seconds) < _MOST_SECONDS:
            raise ValueError(f"{here}t is {_shown(seconds)}, not a number of seconds")
        if kind == "subagent":
            inner = list(_requests(entry, here, block_size))
            # Some traces count a sub-agent's times from its own start, and others from the start of the trace.
            start = seconds if any(each.seconds < seconds - _CLOCK_ROUNDING for each in inner) else 0
            yield from (replace(each, seconds=start + each.seconds) for each in inner)
        elif kind not in ("n", "s"):
            raise ValueError(f'{here}type is {_shown(kind)}, not "n", "s" or "subagent"')
        elif (request := _request(entry, here, seconds, block_size)).prompt:
            yield request


def _request(entry: dict[str, Any], place: str, seconds: float, block_size: int) -> Request:
    prompt, reply = _whole(entry, "in", place), _whole(entry, "out", place)
    if prompt + reply > MOST_CONTEXT:
        raise ValueError(f"{place}in and out add up to {prompt + reply:,} tokens, and the limit is {MOST_CONTEXT:,}")
    blocks = _list(entry, "hash_ids", place)
    if strange := [block for block in blocks if type(block) is not int]:
        raise ValueError(f"{place}hash_ids holds {_shown(strange[0])}, not a whole number")
    return Request(seconds, prompt, reply, tuple(blocks[: -(-prompt // block_size)]))


def _field(entry: dict[str, Any], key: str, place: str) -> Any:
    if key not in entry:
        raise ValueError(f"{place}{key} is missing")
    return entry[key]


def _list(entry: dict[str, Any], key: str, place: str) -> list[Any]:
    if not isinstance(value := _field(entry, key, place), list):
        raise ValueError(f"{place}{key} is {_shown(value)}, not a list")
    return value


def _whole(entry: dict[str, Any], key: str, place: str, *, least: int = 0) -> int:
    value = _field(entry, key, place)
    if type(value) not in (int, float) or not least <= value <= MOST_CONTEXT or value % 1:
        raise ValueError(f"{place}{key} is {_shown(value)}, not a whole number from {least} to {MOST_CONTEXT:,}")
    return int(value)


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 30 else text[:27] + "..."
