"""Conversations, which keep a list of messages and a sequence in step."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from llamaroll._errors import ArgumentError, ConcurrentUseError, SavedSequenceError, VocabularyError
from llamaroll.native.common import CommonError, Session
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime import arguments
from llamaroll.runtime.api import messages as checked
from llamaroll.runtime.api.context import Context
from llamaroll.runtime.api.messages import Message
from llamaroll.runtime.api.reply import Reply, ReplyReader
from llamaroll.runtime.generate import next_token
from llamaroll.runtime.generate.job import Job, SequenceAccess
from llamaroll.runtime.generate.options import CheckedOptions, Options
from llamaroll.runtime.memory import saved_file
from llamaroll.runtime.memory.engine import Engine, require_room
from llamaroll.runtime.memory.sequence_handle import SequenceHandle
from llamaroll.runtime.memory.sequence_state import SequenceState
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Closing, unwrap

ToolChoice = Literal["auto", "required", "none"]
AnyMessage = str | Mapping[str, Any]

_EMPTY_ANSWER: Message = {"role": "assistant", "content": [{"type": "text", "text": ""}]}
"""llama.cpp opens no turn for a message to resume whose content is an empty string."""


def _tokenize(vocabulary: Vocabulary, parts: list[tuple[str, bool]]) -> list[int]:
    """Tokenize a prompt as one text, except that what looks like a control token in a message stays text."""

    def needs_escaping(part: tuple[str, bool]) -> bool:
        tokens = vocabulary.tokenize(part[0], add_special=False, parse_special=True) if part[1] else []
        return not all(map(vocabulary.piece, set(tokens)))

    tokens: list[int] = []
    for escaped, group in itertools.groupby(parts, needs_escaping):
        text = "".join(text for text, _ in group)
        tokens += vocabulary.tokenize(text, add_special=not tokens, parse_special=not escaped)
    return tokens


class Conversation(Closing):
    """Messages, and one sequence of a context that holds them. A call that raises leaves the messages as they were."""

    def __init__(
        self,
        context: Context,
        messages: Iterable[AnyMessage] = (),
        *,
        tools: Iterable[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Messages and tools are in OpenAI's format. `variables`, such as `enable_thinking`, go to the template."""
        if not isinstance(context, Context):
            raise ArgumentError("a conversation needs a context. Pass `model.context()`.")
        weights, engine = unwrap(context)
        self._describe(weights, messages, tools, variables)
        self._sequence = SequenceHandle.open(weights, engine)

    def _describe(self, weights: Weights, messages: object, tools: object, variables: object) -> None:
        self._weights, self._messages, self._tools = weights, checked.messages(messages), checked.tools(tools)
        self._variables = arguments.json_object("variables", {} if variables is None else variables)
        if not isinstance(self._variables.get("enable_thinking", True), bool):
            raise ArgumentError("variables.enable_thinking must be True or False.")
        if not self._weights.templates.takes_tools and self._tools:
            raise VocabularyError("this model's chat template has no place for tools. Leave out `tools`.")
        for i, tool in enumerate(self._tools):
            parameters = tool["function"].get("parameters", {})
            next_token.schema_to_gbnf(self._weights, f"tools[{i}].function.parameters", parameters)
        self._version = 0
        """This grows whenever the messages change or a reply begins, which outdates any earlier reply."""

    @classmethod
    def load(cls, context: Context, path: str | os.PathLike[str]) -> Self:
        """Open a conversation from a file that `save` wrote."""
        weights, engine = unwrap(context)
        stored = saved_file.read(Path(path), weights.fingerprint)
        if stored.conversation is None:
            raise SavedSequenceError(f"{path} holds a sequence without messages. Open it with `context.load`.")
        made: Self = cls.__new__(cls)
        made._describe(weights, *map(stored.conversation.get, ("messages", "tools", "variables")))
        made._sequence = SequenceHandle.open(weights, engine, stored)
        return made

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the messages, tools and variables, with the sequence and its checkpoints."""
        described = {"messages": self._messages, "tools": self._tools, "variables": self._variables}
        self._sequence.save(Path(path), described)

    def fork(self) -> Self:
        """Return an independent copy, which takes another of the context's sequences."""
        made: Self = copy.copy(self)
        made._sequence = self._sequence.fork()
        return made

    def close(self) -> None:
        self._sequence.close()

    @property
    def messages(self) -> list[Message]:
        """A copy of the messages."""
        return copy.deepcopy(self._messages)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """A copy of the tools."""
        return copy.deepcopy(self._tools)

    @property
    def variables(self) -> dict[str, Any]:
        """A copy of the variables that go to the template."""
        return copy.deepcopy(self._variables)

    def add(self, *messages: AnyMessage) -> None:
        """Append messages without replying. A str stands for a user's message."""
        self._set([*self._messages, *checked.messages(messages, len(self._messages))])

    def edit(self, index: int, message: AnyMessage | None) -> None:
        """Drop a message and all that follow it, and put `message` in its place. A str changes only its content."""
        count = len(self._messages)
        if not count:
            raise ArgumentError("there is no message to edit. Add one first.")
        index = arguments.whole("index", index, -count, count - 1) % count
        if isinstance(message, str):
            message = self._messages[index] | {"content": message}
        self._set([*self._messages[:index], *checked.messages([] if message is None else [message], index)])

    def render(self) -> str:
        """Return the prompt that the next reply would continue."""
        return "".join(text for text, _ in self._session(self._messages).prompt)

    def reply(self, *messages: AnyMessage, tool_choice: ToolChoice = "auto", **options: Unpack[Options]) -> Reply:
        """Append messages, and start the model's reply. The reply joins the messages when it has been read."""
        history = [*self._messages, *checked.messages(messages, len(self._messages))]
        reply = self._start(history, None, tool_choice, CheckedOptions(options))
        self._messages = history
        return reply

    def regenerate(self, *, tool_choice: ToolChoice = "auto", **options: Unpack[Options]) -> Reply:
        """Start a reply that replaces the last one when it has been read."""
        self._last_reply()
        return self._start(self._messages[:-1], None, tool_choice, CheckedOptions(options))

    def resume(self, **options: Unpack[Options]) -> Reply:
        """Continue the last reply, which was cut short or which you began yourself."""
        wanted, begun = CheckedOptions(options), self._last_reply()
        if "tool_calls" in begun:
            raise ArgumentError("the last message has tool calls, so it is complete. Add their results, and reply.")
        if wanted.constrained:
            raise ArgumentError("a grammar or a schema describes a whole reply. Call regenerate instead.")
        empty = not (begun["content"] or begun.get("reasoning_content"))
        return self._start(self._messages[:-1], None if empty else begun, "auto", wanted)

    def _last_reply(self) -> Message:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            raise ArgumentError("the last message is not the assistant's. Call reply instead.")
        return self._messages[-1]

    def _set(self, messages: list[Message]) -> None:
        """The list is replaced and never changed in place, so forks can share it."""
        self._messages, self._version = messages, self._version + 1

    def _session(
        self, history: list[Message], begun: Message | None = None, tool_choice: str = "auto", schema: object = None
    ) -> Session:
        if not history:
            raise ArgumentError("messages is empty. Add a message first.")
        try:
            return Session(
                self._weights.templates,
                [*history, begun] if begun else history,
                self._tools,
                self._variables,
                tool_choice=tool_choice,
                schema=schema,
                resume=bool(begun),
            )
        except CommonError as error:
            raise ArgumentError(f"the model's chat template does not take these messages ({error}).") from None

    def _start(self, history: list[Message], begun: Message | None, tool_choice: str, options: CheckedOptions) -> Reply:
        if tool_choice not in ("auto", "required", "none"):
            raise ArgumentError(f'tool_choice is {tool_choice!r}. Pass "auto", "required" or "none".')
        if tool_choice == "required" and (options.constrained or not self._tools):
            raise ArgumentError('tool_choice "required" needs tools, and rules out a grammar or a schema.')
        weights, sequence, version = self._weights, self._sequence, self._version + 1
        sequence.state()
        grammar = next_token.grammar_of(weights, options)
        session = self._session(history, begun, "none" if grammar else tool_choice, options.schema)
        if session.has_grammar and not options.grammar:
            try:
                grammar = session.grammar()
            except CommonError as error:
                source = "tools give" if options.schema is None else "schema gives"
                raise ArgumentError(f"{source} no usable grammar ({error}).") from None
        elif grammar:
            # The template has no grammar that leaves room for reasoning, so the reply begins at its answer.
            session = self._session(history, _EMPTY_ANSWER, "none")
        prompt = _tokenize(weights.vocabulary, session.prompt)
        require_room(len(prompt), sequence.engine.length)
        options.stops += session.stops

        def require_current() -> None:
            if self._version != version:
                raise ConcurrentUseError("the conversation went on while this reply was open. Start a new reply.")

        @contextmanager
        def enter(_: Job) -> Iterator[tuple[Engine, SequenceState]]:
            with sequence.locked() as state:
                require_current()
                yield sequence.engine, state

        def finished(message: Message) -> None:
            require_current()
            self._set([*history, message])

        question = history[-1]["role"] == "user" and not begun
        access = SequenceAccess(sequence.engine.guard, enter, sequence)
        job = Job(weights, access, prompt, options, visible=session.preserved, grammar=grammar, question=question)
        self._version = version
        return Reply(ReplyReader(job, session, sum(len(each.get("tool_calls", ())) for each in history), finished))
