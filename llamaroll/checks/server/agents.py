"""Checks that llama-server serves the requests that agents send, with Qwen3.5's chat template."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from llamaroll.build.result import Build
from llamaroll.harness import chat_models, llama_server
from llamaroll.harness.llama_server import Server

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_ASKED = [{"role": "user", "content": "Which one?"}]


def _token(server: Server, piece: str) -> int:
    [token] = server.post("/tokenize", content=piece, parse_special=True)["tokens"]
    return int(token)


def _later_system(server: Server) -> bool:
    """A note after a tool's result must leave the reasoning of that call in the prompt."""
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    earlier: list[dict[str, Any]] = [{"role": "system", "content": text} for text in ("First rule.", "Second rule.")]
    earlier += [*_ASKED, {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}]
    earlier += [{"role": "tool", "content": "Found."}]
    note = {"role": "system", "content": "Hurry."}
    before, after = (
        server.post("/apply-template", messages=messages, add_generation_prompt=False)["prompt"]
        for messages in (earlier, [*earlier, note])
    )
    server.post(MESSAGES, system="A rule.", messages=[*_ASKED, note], max_tokens=1)
    server.post(RESPONSES, instructions="A rule.", input=[note | {"role": "developer"}, *_ASKED], max_output_tokens=1)
    return "Second rule." in before and "Hurry." in after.removeprefix(before) and bool(after.startswith(before))


def _template_refusal(server: Server) -> bool:
    reply = server.http.post(CHAT, json={"messages": [{"role": "system", "content": "A rule."}]})
    message = reply.json()["error"]["message"]
    return reply.status_code == 400 and "No user query found" in message and "\n" not in message


def _responses_history(server: Server) -> bool:
    said = {"role": "assistant", "content": "That one."}
    counts = [
        server.post(RESPONSES, input=[*_ASKED, each, *_ASKED], max_output_tokens=1)["usage"]["input_tokens"]
        for each in (said, said | {"type": "message"})
    ]
    return bool(counts[0] == counts[1])


def _responses_cut(server: Server) -> bool:
    cut = {"input": _ASKED, "max_output_tokens": 3, "ignore_eos": True}
    with server.stream(RESPONSES, **cut, stream=True) as lines:
        *_, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    ended = server.post(RESPONSES, input=_ASKED, logit_bias=[[_token(server, "<|im_end|>"), 100]], max_output_tokens=3)
    return (last["type"], ended["status"]) == ("response.incomplete", "completed") and all(
        (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        for reply in (last["response"], server.post(RESPONSES, **cut))
    )


def eager(server: Server, **more: object) -> dict[str, object]:
    """The options under which a random model calls one tool at once, and then ends."""
    call, end = _token(server, "<tool_call>"), _token(server, "<|im_end|>")
    options = {"logit_bias": [[call, 100], [end, 50]], "parallel_tool_calls": False, "temperature": 0}
    return options | {"max_tokens": 80} | more


def _tool_choice_name(server: Server) -> bool:
    """Each route calls the tool that it names. The prompt lists all tools, and so stays in the cache."""
    names, options, schema = ("read", "write"), eager(server), {"type": "object", "properties": {}}
    functions = [{"name": name, "parameters": schema} for name in names]
    found, lengths = [], set()
    for name in names:
        chat = server.post(
            CHAT,
            messages=_ASKED,
            tools=[{"type": "function", "function": each} for each in functions],
            tool_choice={"type": "function", "function": {"name": name}},
            **options,
        )
        response = server.post(
            RESPONSES,
            input=_ASKED,
            tools=[{"type": "function", **each} for each in functions],
            tool_choice={"type": "function", "name": name},
            **options,
        )
        message = server.post(
            MESSAGES,
            messages=_ASKED,
            tools=[{"name": each, "input_schema": schema} for each in names],
            tool_choice={"type": "tool", "name": name},
            extra_params=options,
        )
        calls = [call["function"] for call in chat["choices"][0]["message"].get("tool_calls", [])]
        found.append([each["name"] for each in (*calls, *response["output"], *message["content"]) if "name" in each])
        lengths.add(chat["usage"]["prompt_tokens"])
    return found == [[name] * 3 for name in names] and len(lengths) == 1


def _tool_enum(server: Server) -> bool:
    """The second argument is as Pydantic writes an optional enum."""
    properties = {
        "size": {"type": "string", "enum": ["s", "xl"]},
        "colour": {"anyOf": [{"$ref": "#/$defs/colour"}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": [*properties], "$defs": {"colour": {"enum": ["red", 'sea "blue"']}}}
    tools = [{"type": "function", "function": {"name": "order", "parameters": {"type": "object", **schema}}}]
    for seed in range(4):
        options = eager(server, temperature=1, seed=seed, max_tokens=150)
        [choice] = server.post(CHAT, messages=_ASKED, tools=tools, **options)["choices"]
        if choice["finish_reason"] != "tool_calls":
            return False
        got = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
        if got["size"] not in ("s", "xl") or got["colour"] not in ("red", 'sea "blue"', None):
            return False
    return True


def _thinking_disabled(server: Server) -> bool:
    body = {"messages": _ASKED, "max_tokens": 4, "extra_params": {"logit_bias": [["a", 100]]}}
    replies = [server.post(MESSAGES, **body, **more) for more in ({}, {"thinking": {"type": "disabled"}})]
    return [reply["content"][0]["type"] for reply in replies] == ["thinking", "text"]


def _served(check: Callable[[Server], bool], build: Build) -> bool:
    with llama_server.serving(build, "-m", chat_models.family(build, "qwen35").hybrid, "-t", 1) as server:
        return check(server)


CHECKS: dict[str, Callable[[Build], bool]] = {
    name: partial(_served, check)
    for name, check in {
        "later-system": _later_system,
        "template-refusal": _template_refusal,
        "responses-history": _responses_history,
        "responses-cut": _responses_cut,
        "tool-choice-name": _tool_choice_name,
        "tool-enum": _tool_enum,
        "thinking-disabled": _thinking_disabled,
    }.items()
}
