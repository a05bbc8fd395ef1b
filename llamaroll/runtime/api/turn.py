"""One turn of a chat: the prompt that llama-server makes of a request, and the form that the reply must have."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.common import CommonError, Piece, Request, Session
from llamaroll.runtime.api import parsing, prompts
from llamaroll.runtime.api.messages import Message
from llamaroll.runtime.generate import guide, objects
from llamaroll.runtime.generate.form import Form, form_of, joined
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.schema import Complaint, Schema, changed, find
from llamaroll.runtime.memory.engine import require_room
from llamaroll.runtime.memory.weights import Weights

ToolChoice = Literal["auto", "required", "none"] | Mapping[str, Any]

_EMPTY_ANSWER: Message = {"role": "assistant", "content": [{"type": "text", "text": ""}]}
"""llama.cpp opens no turn for a message to resume whose content is an empty string."""
_THOUGHT, _ANSWER = "~thought~", "~answer~"


def schemas_of(weights: Weights, tools: Sequence[Mapping[str, Any]]) -> dict[str, Schema]:
    """Return the schema of each tool's arguments. This raises if the model has no template that takes the tools."""
    if not weights.templates.takes_tools and tools:
        raise VocabularyError("this model's chat template has no place for tools. Leave out `tools`.")
    return {
        tool["function"]["name"]: Schema(f"tools[{i}].function.parameters", tool["function"].get("parameters", {}))
        for i, tool in enumerate(tools)
    }


def _text_of(content: str | Sequence[Mapping[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _continued(given: str, parsed: str) -> str:
    """Return the text that a reply continues. The template may have trimmed its end, and put markup before it."""
    start = (parsed := prompts.unmarked(parsed)).find(given.strip())
    return parsed[start:] if given.strip() and start >= 0 else given


def render(weights: Weights, request: Request) -> Session:
    """The session's prompt has the marks of `prompts`."""
    if not request.messages:
        raise ArgumentError("messages is empty. Add a message first.")
    templates = weights.templates
    if request.resume and not templates.jinja:  # A built-in template can only begin a reply.
        session = render(weights, replace(request, messages=request.messages[:-1], resume=False))
        session.prompt += _text_of(prompts.prompter(weights.vocabulary).marked(request).messages[-1]["content"])
        session.parse_with()
        return session
    try:
        return Session(templates, prompts.prompter(weights.vocabulary).marked(request))
    except CommonError as error:
        if not templates.jinja:
            raise VocabularyError("this model's chat template is not Jinja, nor a name that llama.cpp knows.") from None
        cause = prompts.unmarked(str(error))[:500]
        raise ArgumentError(f"the model's chat template does not take these messages ({cause}).") from None


def continuing(request: Request) -> Request:
    """Return the request whose reply continues the last message, if that is the assistant's."""
    last = request.messages[-1] if request.messages else {}
    if last.get("role") != "assistant":
        return request
    begun = any(last.get(key) for key in ("content", "reasoning_content", "tool_calls"))
    return replace(request, resume=True) if begun else replace(request, messages=request.messages[:-1])


def tokens_of(weights: Weights, prompt: str, limit: int) -> list[int]:
    prompts.require_fit(weights.vocabulary, prompt, limit)
    tokens = prompts.prompter(weights.vocabulary).tokenize(weights.vocabulary, prompt)
    require_room(len(tokens), limit)
    return tokens


class Turn:
    def __init__(
        self,
        weights: Weights,
        request: Request,
        schemas: Mapping[str, Schema],
        tool_choice: ToolChoice,
        options: CheckedOptions,
    ) -> None:
        """`schemas` are those of the request's tools. The options gain the template's stop strings."""
        self._weights, self.schemas = weights, schemas
        choice, callable_tools = _chosen(tool_choice, request.tools, constrained=options.constrained)
        request = replace(request, tool_choice=choice)
        if request.resume and options.constrained:
            raise ArgumentError(
                "a grammar, schema, regex or choice describes a whole reply, so it cannot continue one."
            )
        if request.resume and "tool_calls" in request.messages[-1]:
            raise ArgumentError("the last message has tool calls, so it is complete. Add their results, and reply.")
        self.session, self.form = self._constrained(request, options) if options.constrained else self._free(request)
        self.prompt = self.session.prompt
        # The prompt keeps all the tools as they were given, so that it need not be decoded again.
        if not options.constrained and (usable := list(map(_for_the_grammar, callable_tools))) != request.tools:
            self.session, self.form = self._free(replace(request, tools=usable))
        session = self.session
        self.form = replace(self.form, answer=lambda pieces: str(parsing.whole(session, pieces)["content"]))
        options.stops += self.session.stops
        last = request.messages[-1] if request.resume else {}
        self.earlier = {
            field: _continued(_text_of(last.get(key, "")), self.session.begun[field])
            for field, key in (("content", "content"), ("reasoning", "reasoning_content"))
        }
        """What a resumed message has already."""
        self.question = request.messages[-1]["role"] == "user"
        self.earlier_calls = sum(len(each.get("tool_calls", ())) for each in request.messages)

    def _free(self, request: Request) -> tuple[Session, Form]:
        session = render(self._weights, request)
        try:
            grammar = session.grammar() if session.has_grammar else None
        except CommonError as error:
            raise ArgumentError(f"tools give no usable grammar ({str(error)[:200]}).") from None
        judge = self._judge_of(self._calls_complaint) if request.tools else None
        form = Form(session.preserved, judge=judge, ends=session.stops, hidden=True)
        if grammar:  # Until a call begins, it allows any text. That does not hold if a call is required.
            form = replace(form, grammar=lambda _: grammar, heals=request.tool_choice != "required")
        return session, form

    def _constrained(self, request: Request, options: CheckedOptions) -> tuple[Session, Form]:
        weights, form = self._weights, form_of(self._weights, options)
        if (schema := options.schema) and weights.templates.shows_schema:
            request = replace(request, schema=json.dumps(schema.json, ensure_ascii=False))
        session = render(weights, replace(request, messages=[*request.messages, _EMPTY_ANSWER], resume=True))
        session.parse_with()
        if not options.grammar and (found := self._room_to_think(request, session.prompt, spaced=bool(schema))):
            session, form = found[0], replace(form, reply=found[1])
        if not schema:
            return session, form

        def complaint(message: dict[str, Any], text: str) -> Complaint | None:
            return schema.complaint(message["content"], text, max(0, text.rfind(message["content"].strip())))

        return session, replace(form, judge=self._judge_of(complaint))

    def _room_to_think(self, request: Request, direct: str, *, spaced: bool) -> tuple[Session, str] | None:
        """Return a session in which the model may think first, and the Lark rules of such a reply.

        `direct` is the prompt of a reply that begins at its answer. The template shows the markup around a thought.
        If the answer is `spaced`, white space before it means nothing. Otherwise it must be the template's own.
        """
        session = render(self._weights, request)
        if not (session.thinking_ends and request.variables.get("enable_thinking", True)):
            return None
        example = {"role": "assistant", "reasoning_content": _THOUGHT, "content": _ANSWER}
        whole = render(self._weights, replace(request, messages=[*request.messages, example], resume=True)).prompt
        opening, _, rest = whole.removeprefix(session.prompt).partition(_THOUGHT)
        between = rest.removesuffix(_ANSWER)
        end = next((tag.strip() for tag in session.thinking_ends if tag.strip() in between), None)
        if not (whole.startswith(session.prompt) and end):
            return None
        trimmed = str.strip if spaced else str
        opening, after = opening.strip(), trimmed(between.partition(end)[2])
        space, at_once = "SPACE?" * spaced, trimmed(direct.removeprefix(session.prompt))
        ways = [f"{guide.literal(opening)} thought {f'{space} {guide.literal(after)}' * bool(after)}"]
        # An empty thought is covered already, and as a rule of its own it would win over any other.
        if direct.startswith(session.prompt) and not at_once.strip().startswith(opening):
            ways.append(guide.literal(at_once))

        def split(text: str) -> tuple[str, str]:
            skipped = str.lstrip if spaced else str
            if not (text.startswith(opening) or opening.startswith(text)):
                return "", skipped(text[len(at_once) :])
            thought, _, rest = text[len(opening) :].partition(end)
            return thought.strip(), skipped(skipped(rest)[len(after) :])

        session.parse_with(split)
        rules = [" | ".join(f"{way} {space} answer" for way in ways), r"SPACE: /[ \n]{1,4}/"]
        return session, "\n".join([*rules, f"thought[lazy]: {guide.ANYTHING} {guide.literal(end)}"])

    def _judge_of(
        self, complaint: Callable[[dict[str, Any], str], Complaint | None]
    ) -> Callable[[Sequence[Piece]], Complaint | None]:
        """`complaint` gets the parsed message and the reply's whole text."""

        def judge(pieces: Sequence[Piece]) -> Complaint | None:
            return complaint(parsing.whole(self.session, pieces), joined(pieces))

        return judge

    def _calls_complaint(self, message: dict[str, Any], text: str) -> Complaint | None:
        start = 0
        for field in ("reasoning", "content"):
            start = find(message[field].strip(), text, start).stop
        for call in message["calls"]:
            start = find(call["name"], text, start).stop
            if found := self.schemas[call["name"]].complaint(call["arguments"] or "{}", text, start):
                return replace(found, message=f"the call of {call['name']}, {found.message}")
        return None


def _for_the_grammar(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (parameters := tool["function"].get("parameters")):
        return tool
    return {**tool, "function": tool["function"] | {"parameters": changed(objects.merged(parameters), guide.as_number)}}


def _chosen(choice: ToolChoice, tools: Sequence[Mapping[str, Any]], *, constrained: bool) -> tuple[str, Sequence[Any]]:
    """Return llama.cpp's word for a choice of tools, and the tools that the model may call."""
    if isinstance(choice, Mapping):
        named = choice.get("function")
        name = named.get("name") if isinstance(named, Mapping) else None
        choice, tools = "required", [tool for tool in tools if tool["function"]["name"] == name]
        if not tools:
            raise ArgumentError(f"tool_choice names the function {name!r}, which is not among the tools.")
    if choice not in ("auto", "required", "none"):
        raise ArgumentError(f'tool_choice is {choice!r}. Pass "auto", "required", "none", or a function by its name.')
    if choice == "required" and (constrained or not tools):
        raise ArgumentError('tool_choice "required" needs tools, and a reply whose form is free.')
    return "none" if constrained else choice, tools
