"""A reply in a chat, parsed into its answer, its reasoning and its tool calls."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llamaroll._errors import ConcurrentUseError
from llamaroll.runtime.api import parsing
from llamaroll.runtime.api.generation import Generation, Reader
from llamaroll.runtime.api.messages import Message
from llamaroll.runtime.api.parsing import GrowingParser
from llamaroll.runtime.api.turn import Turn
from llamaroll.runtime.generate.job import Job


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class ReplyReader(Reader):
    """Passes the text through the template's parser, and gives only the answer."""

    def __init__(self, job: Job, turn: Turn, finished: Callable[[Message], None] = lambda message: None) -> None:
        """`finished` gets the message once it is complete or cancelled."""
        super().__init__(job)
        self._turn, self._finished, self._parser = turn, finished, GrowingParser(turn.session)
        self._setbacks = 0
        self._whole: dict[str, Any] | None = None
        self.tool_calls: list[ToolCall] = []

    @property
    def reasoning(self) -> str:
        added: str = self._whole["reasoning"] if self._whole else self._parser.field("reasoning")
        return self._turn.earlier["reasoning"] + added

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self._turn.earlier["content"] + self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message

    def collect(self) -> str:
        job, session, start = self.job, self._turn.session, self.job.text.shown
        # The judge has used the session's parser, or a tool call that the parser has read was taken back.
        if self._setbacks != (setbacks := len(job.complaints) + job.text.retractions):
            self._setbacks, self._parser, start = setbacks, GrowingParser(session), 0
        shown = self._text.tell()
        job.text.show(final=bool(job.finish))
        if job.finish:
            self.finish = job.finish
            self._whole = parsing.whole(session, job.pieces(0, job.text.shown))
            if job.ended(job.finish):
                self.tool_calls = [self._call(i, call) for i, call in enumerate(self._whole["calls"])]
            piece: str = self._whole["content"][shown:]
        elif start < job.text.shown:
            self._parser.feed(job.pieces(start, job.text.shown))
            # The parser may yet drop white space at the end, as it does before a tool call.
            piece = self._parser.field("content", shown).rstrip()
        else:
            return ""
        self._text.write(piece)
        if job.finish and not (job.finish == "rejected" and job.complaints):
            self._finished(self.message)
        return piece

    def cancelled(self) -> None:
        """Keep what has been shown as the message, unless the conversation has gone on."""
        if self.text or self.reasoning:
            with suppress(ConcurrentUseError):
                self._finished(self.message)

    def _call(self, index: int, parsed: dict[str, str]) -> ToolCall:
        # Some templates insist on ids of nine letters and digits.
        name = parsed["id"] or f"call{self._turn.earlier_calls + index:05}"
        return ToolCall(name, parsed["name"], self._turn.schemas[parsed["name"]].parsed(parsed["arguments"] or "{}"))


class Reply(Generation):
    """A generation whose pieces and `text` are the answer alone."""

    _inner: ReplyReader

    def cancel(self) -> None:
        """End the reply where it is. In a conversation, what has been shown joins the messages and can be resumed."""
        if not self.finish:
            super().cancel()
            self._inner.cancelled()

    @property
    def reasoning(self) -> str:
        return self._inner.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """They appear when the model has ended its reply. A reply that was cut short has none."""
        return self._inner.tool_calls

    @property
    def message(self) -> Message:
        """The reply so far, as an OpenAI-style message."""
        return self._inner.message
