"""Conversations, which keep a list of messages and a sequence in step."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, Unpack

from llamaroll._errors import ArgumentError, ConcurrentUseError, ContextFullError, SavedSequenceError
from llamaroll.native.common import Request
from llamaroll.runtime import arguments
from llamaroll.runtime.api import messages as checked
from llamaroll.runtime.api import prompts, turn
from llamaroll.runtime.api.context import Context
from llamaroll.runtime.api.messages import AnyMessage, AnyTool, Message
from llamaroll.runtime.api.reply import Reply, ReplyReader
from llamaroll.runtime.api.turn import ToolChoice, Turn
from llamaroll.runtime.generate.job import Job, SequenceAccess
from llamaroll.runtime.generate.options import UNLIMITED, CheckedOptions, Options
from llamaroll.runtime.generate.schema import Schema
from llamaroll.runtime.memory import saved_file
from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.sequence_handle import SequenceHandle
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Closing, unwrap


class Conversation(Closing):
    """Messages, and one sequence of a context that holds them. A call that raises leaves the messages as they were."""

    def __init__(
        self,
        context: Context,
        messages: Iterable[AnyMessage] = (),
        *,
        tools: Iterable[AnyTool] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Messages and tools are in OpenAI's format. `variables`, such as `enable_thinking`, go to the template."""
        if not isinstance(context, Context):
            raise ArgumentError("a conversation needs a context. Pass `model.context()`.")
        weights, engine = unwrap(context)
        self._describe(weights, messages, tools, variables)
        self._schemas  # noqa: B018 (this raises for a bad tool)
        self._sequence = SequenceHandle.open(weights, engine)

    @functools.cached_property
    def _schemas(self) -> dict[str, Schema]:
        return turn.schemas_of(self._weights, self._tools)

    def _describe(self, weights: Weights, messages: object, tools: object, variables: object) -> None:
        self._weights, self._messages, self._tools = weights, checked.messages(messages), checked.tools(tools)
        self._variables = checked.variables(variables)
        self._decoded: list[Message] | None = None
        """The messages that the sequence was last given."""
        self._version = 0
        """This grows whenever the messages change or a reply begins, which outdates any earlier reply."""

    @classmethod
    def load(cls, context: Context, path: str | os.PathLike[str]) -> Self:
        """Open a conversation from a file that `save` wrote."""
        weights, engine = unwrap(context)
        stored = saved_file.read(Path(path), weights.origin)
        if stored.conversation is None:
            raise SavedSequenceError(f"{path} holds a sequence without messages. Open it with `context.load`.")
        made: Self = cls.__new__(cls)
        made._describe(weights, *map(stored.conversation.get, ("messages", "tools", "variables")))
        made._sequence = SequenceHandle.open(weights, engine, stored)
        made._decoded = made._messages if stored.tokens else None
        return made

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the messages, tools and variables, with the sequence and its checkpoints."""
        described = {"messages": self._messages, "tools": self._tools, "variables": self._variables}
        self._sequence.save(Path(path), described)

    def fork(self) -> Self:
        """Return an independent copy, which takes another of the context's sequences."""
        if self._messages and self._messages is not self._decoded:
            self._decode_what_forks_share()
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
        return prompts.unmarked(turn.render(self._weights, self._request(self._messages)).prompt)

    def reply(
        self,
        *messages: AnyMessage,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        drop_old_turns: bool = False,
        **options: Unpack[Options],
    ) -> Reply:
        """Append messages, and start the model's reply. The reply joins the messages when it has been read.

        With `drop_old_turns`, a chat that leaves no room for the reply loses its oldest turns.
        """
        history = [*self._messages, *checked.messages(messages, len(self._messages))]
        wanted = CheckedOptions(options, chat=True)
        history = self._recent(history, wanted.max_tokens) if drop_old_turns else history
        reply = self._start(history, self._request(history, parallel_tool_calls), tool_choice, wanted)
        self._messages = self._decoded = history
        return reply

    def regenerate(
        self, *, tool_choice: ToolChoice = "auto", parallel_tool_calls: bool = True, **options: Unpack[Options]
    ) -> Reply:
        """Start a reply that replaces the last one."""
        self._last_reply()
        history = self._messages[:-1]
        return self._start(
            history, self._request(history, parallel_tool_calls), tool_choice, CheckedOptions(options, chat=True)
        )

    def resume(self, **options: Unpack[Options]) -> Reply:
        """Continue the last reply, which was cut short or which you began yourself."""
        self._last_reply()
        request = turn.continuing(self._request(self._messages))
        return self._start(self._messages[:-1], request, "auto", CheckedOptions(options, chat=True))

    def _last_reply(self) -> Message:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            raise ArgumentError("the last message is not the assistant's. Call reply instead.")
        return self._messages[-1]

    def _set(self, messages: list[Message]) -> None:
        """The list is replaced and never changed in place, so forks can share it."""
        self._messages, self._version = messages, self._version + 1

    def _request(self, messages: list[Message], parallel_tool_calls: bool = True) -> Request:
        return Request(messages, self._tools, self._variables, parallel_tool_calls=bool(parallel_tool_calls))

    def _tokens(self, messages: list[Message]) -> list[int]:
        request, limit = self._request(messages), self._sequence.engine.length
        prompts.require_room_for(self._weights.vocabulary, request, limit)
        return turn.tokens_of(self._weights, turn.render(self._weights, request).prompt, limit)

    def _recent(self, history: list[Message], room: int) -> list[Message]:
        """Drop the older half of the turns until there is room. Dropping just one would cost a new prompt each time."""
        limit = self._sequence.engine.length
        room = limit // 4 if room == UNLIMITED else min(room, limit // 2)
        while len(turns := [i for i, each in enumerate(history) if each["role"] == "user"]) > 1:
            with suppress(ContextFullError):
                if len(self._tokens(history)) + room <= limit:
                    break
            history = [*history[: turns[0]], *history[turns[len(turns) // 2] :]]
        return history

    def _decode_what_forks_share(self) -> None:
        """Decode the messages that were added since the last reply, as far as any next prompt begins with them."""
        futures: list[list[Message]] = [[{"role": "user", "content": letter}] for letter in "ab"]
        found = []
        for more in futures + [[]] * (self._messages[-1]["role"] in ("user", "tool")):
            with suppress(ArgumentError, ContextFullError):  # A reply will report these.
                found.append(self._tokens(self._messages + more))
        shared = found[0][: min(common_prefix(found[0], each) for each in found)] if found else []
        with self._sequence.locked() as state:
            if (kept := common_prefix(state.tokens, shared)) < len(shared):
                self._sequence.engine.replace({state: (kept, shared[kept:])})
        self._decoded = self._messages

    def _start(self, history: list[Message], request: Request, choice: ToolChoice, options: CheckedOptions) -> Reply:
        """The reply will follow `history`."""
        weights, sequence, version = self._weights, self._sequence, self._version + 1
        sequence.state()
        prompts.require_room_for(weights.vocabulary, request, sequence.engine.length)
        made = Turn(weights, request, self._schemas, choice, options)
        prompt = turn.tokens_of(weights, made.prompt, sequence.engine.length)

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
            self._decoded = self._messages

        access = SequenceAccess(sequence.engine.guard, enter, sequence)
        job = Job(weights, access, prompt, options, form=made.form, question=made.question, heal=request.resume)
        self._version = version
        return Reply(ReplyReader(job, made, finished))
