"""A client of llama-server that dictates every reply, and notes how much of each prompt the server decoded."""

import copy
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from llamaroll.harness.llama_server import Server
from llamaroll.harness.loopback import ServerError

Message = dict[str, Any]
CHAT = "/v1/chat/completions"


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


@dataclass(frozen=True)
class Count:
    prompt: int
    decoded: int


class Client:
    """A grammar forces each reply, so every model holds the same conversation whatever its weights are."""

    def __init__(self, start: Callable[[], AbstractContextManager[Server]], words: Sequence[str], seed: str) -> None:
        self.counts: list[Count] = []
        self.seconds = 0.0
        """How long the agents of `chat_together` took until all had finished."""
        self._start, self._words, self._random = start, words, random.Random(seed)
        self._running = ExitStack()
        self.restart()

    def restart(self) -> None:
        self.close()
        self.server = self._running.enter_context(self._start())

    def close(self) -> None:
        self._running.close()

    def text(self, tokens: int) -> str:
        """New text of about this many tokens. The length varies, so that no workload lines up with a batch."""
        count = max(1, round(tokens * self._random.uniform(0.8, 1.2)))
        return " ".join(self._random.choices(self._words, k=count))

    def ask(self, path: str, reply: str, **body: object) -> None:
        tokens = self._tokens(reply)
        timings = self.server.post(path, **_dictate(tokens), **body)["timings"]
        if "stop" not in body and timings["predicted_n"] != len(tokens) + 1:
            raise ServerError(f"llama-server did not give the dictated reply: {self.server.last_words}")
        self._note(timings)

    def chat(self, messages: Sequence[Message], tokens: int, *, thinking: int = 0, **body: object) -> Message:
        """Returns the reply, of about `tokens` tokens, as a client would put it into the history."""
        answer = self.text(tokens)
        reply = f"{self.text(thinking)}\n</think>\n\n{answer}" if thinking else answer
        self.ask(CHAT, reply, **_chat(messages, thinking=bool(thinking)), **body)
        return {"role": "assistant", "content": answer}

    def chat_together(self, conversations: Sequence[list[Message]], turns: int) -> None:
        """Starts an agent on each conversation at once. Each asks again as soon as it has its reply."""
        agents = [copy.copy(self) for _ in conversations]
        for agent in agents:
            agent.counts, agent._random = [], random.Random(self._random.random())

        def run(agent: Client, messages: list[Message]) -> None:
            for _ in range(turns):
                messages.append(user(agent.text(150)))
                messages.append(agent.chat(messages, 40))

        start = time.perf_counter()
        with ThreadPoolExecutor(len(agents)) as threads:
            list(threads.map(run, agents, conversations))
        self.seconds = time.perf_counter() - start
        self.counts += [count for agent in agents for count in agent.counts]

    def resume(self, messages: Sequence[Message], start: str, tokens: int) -> str:
        """Has the server continue a reply from `start`, and returns the whole reply."""
        rest = " " + self.text(tokens)
        self.ask(CHAT, rest, **_chat([*messages, {"role": "assistant", "content": start}]))
        return start + rest

    def cancel(self, messages: Sequence[Message], tokens: int, *, ahead: int) -> str:
        """Hangs up on a streamed reply, and returns the part that was read.

        The reply ends `ahead` tokens later. A real model gets about that far before the server notices, whereas these
        small ones would get any distance, and a different one in each run.
        """
        read = self.text(tokens)
        with self._stream(messages, _dictate(self._tokens(f"{read} {self.text(ahead)}"))) as pieces:
            received = ""
            while len(received) < len(read):
                received += next(pieces)
        while any(slot["is_processing"] for slot in self.server.http.get("/slots").json()):
            time.sleep(0.005)
        return read

    @contextmanager
    def busy(self, messages: Sequence[Message]) -> Iterator[None]:
        """Keeps a slot generating a reply until the block ends."""
        [token] = self._tokens(" " + self.text(1))
        with self._stream(messages, {"logit_bias": [[token, 100]], "temperature": 0}) as pieces:
            next(pieces)
            yield

    @contextmanager
    def _stream(self, messages: Sequence[Message], options: dict[str, object]) -> Iterator[Iterator[str]]:
        def pieces(lines: Iterator[str]) -> Iterator[str]:
            noted = False
            for line in lines:
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                if "timings" in event and not noted:
                    self._note(event["timings"])
                    noted = True
                if noted and event.get("choices"):
                    yield event["choices"][0]["delta"].get("content") or ""
            raise ServerError(f"llama-server ended a stream early: {self.server.last_words}")

        body = _chat(messages) | options | {"stream": True, "timings_per_token": True}
        with self.server.stream(CHAT, **body) as lines:
            yield pieces(lines)

    def _tokens(self, text: str) -> list[int]:
        return list(self.server.post("/tokenize", content=text)["tokens"])

    def _note(self, timings: dict[str, int]) -> None:
        self.counts.append(Count(timings["cache_n"] + timings["prompt_n"], timings["prompt_n"]))


def _dictate(tokens: Sequence[int]) -> dict[str, object]:
    return {"grammar": "root ::= " + " ".join(f"<[{token}]>" for token in tokens), "samplers": ["top_k"], "top_k": 1}


def _chat(messages: Sequence[Message], *, thinking: bool = False) -> dict[str, object]:
    return {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinking}}
