"""A reply in a conversation, parsed into its answer, its reasoning and its tool calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.native.common import CommonError, Session
from llamaroll.runtime.api.generation import Generation, Reader
from llamaroll.runtime.api.messages import Message
from llamaroll.runtime.generate.job import Job


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class ReplyReader(Reader):
    """Passes the text through the template's parser, and gives only the answer."""

    def __init__(self, job: Job, session: Session, first_call: int, finished: Callable[[Message], None]) -> None:
        """Calls are numbered from `first_call`. `finished` gets the message once it is complete."""
        super().__init__(job)
        self._session, self._first_call, self._finished = session, first_call, finished
        self._earlier: str = session.message["content"]
        """The part of the answer that a resumed message already had."""
        self.tool_calls: list[ToolCall] = []

    @property
    def reasoning(self) -> str:
        return str(self._session.message["reasoning"])

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self._session.message["content"]}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message

    def collect(self) -> str:
        job, last = self.job, bool(self.job.finish)
        pieces = [
            (text, None if i is None else job.tokens[job.start + i]) for text, i in job.text.show_by_token(final=last)
        ]
        if not (pieces or last):
            return ""
        try:
            self.finish = job.finish  # the parser takes its last text only once
            self._session.feed(pieces, last=last)
            if job.finish == "end" or job.text.stopped_by in self._session.stops:
                self.tool_calls = [self._call(i, call) for i, call in enumerate(self._session.message["calls"])]
        except (CommonError, ValueError) as error:
            if last:
                raise LlamarollError(f"the reply does not have its template's format ({error}). Ask again.") from None
        answer: str = self._session.message["content"][len(self._earlier) :]
        # The parser may yet drop white space at the end, as it does before a tool call.
        piece = (answer if last else answer.rstrip())[len(self.text) :]
        self.text += piece
        if last:
            self._finished(self.message)
        return piece

    def _call(self, index: int, parsed: dict[str, str]) -> ToolCall:
        # Some templates insist on ids of nine letters and digits.
        name = parsed["id"] or f"call{self._first_call + index:05}"
        return ToolCall(name, parsed["name"], json.loads(parsed["arguments"] or "{}"))


class Reply(Generation):
    """A generation whose pieces and `text` are the answer alone."""

    _inner: ReplyReader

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
