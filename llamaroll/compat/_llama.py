"""`llama_cpp.Llama`, with rewinds that work on recurrent models."""

import copy
import inspect
import itertools
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import llama_cpp.llama_cpp
import numpy as np
from llama_cpp.llama_cache import LlamaRAMCache

from llamaroll import _cpus
from llamaroll._errors import ArgumentError, LlamarollError
from llamaroll.compat import _context, _openai
from llamaroll.compat._grammars import Follower, Grammars
from llamaroll.compat._prompts import Formatter, Quoting
from llamaroll.models import header
from llamaroll.native.context import Logits
from llamaroll.native.library import ClosedError
from llamaroll.runtime import arguments
from llamaroll.runtime.api.prompts import excess
from llamaroll.runtime.memory import checkpoints
from llamaroll.runtime.memory.checkpoints import Checkpoint, Checkpoints

c: Any = llama_cpp.llama_cpp

_CHECKPOINTS_IN_A_STATE = 4
"""Each can take 150 MiB of a cache, so a state carries only a few."""


def _size(states: Iterable[llama_cpp.LlamaState]) -> int:
    """Return the bytes that states hold. A checkpoint that several share counts once."""
    total, shared = 0, dict[int, int]()
    for state in states:
        total += state.llama_state_size
        if ours := getattr(state, "_llamaroll", None):
            total += state.scores.nbytes + state.input_ids.nbytes
            shared |= {id(data): len(data) for _, data in ours["checkpoints"]}
    return total + sum(shared.values())


# This cache adds up only `llama_state_size`, which cannot grow because `load_state` reads that many bytes.
LlamaRAMCache.cache_size = property(lambda cache: _size(cache.cache_state.values()))  # type: ignore[method-assign,assignment]


def _explain_if_no_model(path: Path) -> None:
    """The base class only says that a file failed to load."""
    try:
        if path.exists():
            header.architecture_of(path)
    except LlamarollError as error:
        raise ArgumentError(str(error)) from None


class Llama(llama_cpp.Llama):
    """It takes the arguments of `llama_cpp.Llama`, and also `n_rs_seq` (the window) and `checkpoint_bytes`."""

    def __init__(
        self,
        model_path: str,
        *,
        n_rs_seq: int | None = None,
        checkpoint_bytes: int = checkpoints.BUDGET,
        **options: Any,
    ) -> None:
        drafter, on_gpu = options.get("draft_model"), bool(options.get("n_gpu_layers"))
        if on_gpu and not c.llama_supports_gpu_offload():
            on_gpu = False
            warnings.warn("n_gpu_layers has no effect: start with `llamaroll run --backend NAME --`.", stacklevel=2)
        if n_rs_seq is None:
            depth = getattr(drafter, "num_pred_tokens", 0 if drafter is None else 8)
            # Snapshots cost a whole state each, so there are only as many as a draft needs.
            window, snapshots = (0, 0) if options.get("embedding") else (max(depth, 8), depth)
        else:
            window = snapshots = arguments.whole("n_rs_seq", n_rs_seq, 0)
        self._budget = arguments.whole("checkpoint_bytes", checkpoint_bytes, 0, 2**63)
        self._checkpoints = Checkpoints()
        self._evaluated = self._text_from = 0
        self._next_is_prompt = self._generating = self._parted = self._copying_state = False
        self._max_tokens = 0
        """The limit of the completion that is about to call `generate`, which may hold tokens back. 0 is none."""
        self._scores_missing = False
        """Whether `scores` lacks the logits of some of the tokens."""
        self._scores_for_logprobs = False
        """Whether the logits of every position are stored only because the last completion wanted `logprobs`."""
        for name in ("n_threads", "n_threads_batch"):
            if (options.get(name) or 0) <= 0:
                options[name] = _cpus.threads()
        try:
            with _context.rollback(window, snapshots if on_gpu else None):
                super().__init__(model_path, **options)
        except ValueError:
            _explain_if_no_model(Path(model_path))
            raise
        self._window = self.context_params.n_rs_seq
        self._quoting, self._grammars = Quoting(self._model), Grammars(self._model)
        self._use_our_formatter()
        # With a drafter the base class stores the logits of every position, though it has made no room for them.
        self._logits_all = bool(options.get("logits_all"))
        self._recurrent = bool(self._is_recurrent or self._is_hybrid)
        if self._recurrent:
            self._granted = c.llama_n_rs_seq(self._ctx.ctx)
            self._replay_window = self._granted if _context.replays(self._ctx) else 0
            self._memory = _context.Memory(self._ctx)
            me: Any = weakref.proxy(self)  # a cycle would keep the model in memory after its last use
            self._ctx.kv_cache_seq_rm = lambda seq_id, p0, p1: Llama._remove(me, seq_id, p0, p1)  # type: ignore[method-assign]

    def _use_our_formatter(self) -> None:
        """Replace the handlers that the base class has made from the model's own templates."""
        ends = {"eos_token": self.token_eos(), "bos_token": self.token_bos()}
        texts = {name: self._model.token_get_text(token) if token >= 0 else "" for name, token in ends.items()}
        for name in self._chat_handlers:
            template = (
                self.metadata.get(f"tokenizer.{name.removesuffix('.default')}") or self.metadata[f"tokenizer.{name}"]
            )
            self._chat_handlers[name] = Formatter(template, self._quoting, **texts).to_chat_handler()

    def create_chat_completion(self, messages: Any, *more: Any, **options: Any) -> Any:
        """It also takes OpenAI's newer fields and its SDK's messages. A message cannot hold a control token."""
        messages = [each.model_dump() if hasattr(each, "model_dump") else dict(each) for each in messages]
        request = _openai.adapt({"messages": messages, **options})
        arguments.require_shallow("messages", request["messages"])
        contents = (each["content"] for each in request["messages"] if isinstance(each["content"], str))
        self._require_fit("".join(contents))
        return super().create_chat_completion(self._quoting.quote(request.pop("messages")), *more, **request)

    def _require_fit(self, text: str) -> None:
        """The base class would first tokenize all of a huge text. Its server knows the error by these words.

        The margin is wide, since a template may drop earlier reasoning.
        """
        if count := excess(lambda part: self.tokenize(part.encode(errors="replace")), text, self._n_ctx, times=16):
            raise ArgumentError(f"Requested tokens ({count}) exceed context window of {self._n_ctx}")

    def _init_sampler(self, *arguments: Any, **options: Any) -> Any:
        """A schema arrives here only from `sample`, which draws a text's first token."""
        return super()._init_sampler(*arguments, **self._following(options)[1])

    def _following(self, options: dict[str, Any]) -> tuple[Follower | None, dict[str, Any]]:
        """Return the follower of the options' schema, and options in which it takes the grammar's place."""
        if follower := self._grammars.follower(options["grammar"]) if options.get("grammar") else None:
            options = options | {
                "grammar": None,
                "logits_processor": [*(options.get("logits_processor") or ()), follower],
            }
        return follower, options

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        quoted = self._quoting.tokenize(text, add_bos=add_bos) if special else None
        return super().tokenize(text, add_bos, special) if quoted is None else quoted

    @property
    def scores(self) -> Logits:
        """The logits of each position. With a drafter they are stored only from the first time that they are wanted."""
        if not self._copying_state:
            self._keep_all_scores()
            self._fill_scores()
        return self._stored_scores

    @scores.setter
    def scores(self, scores: Logits) -> None:
        self._stored_scores = scores

    @contextmanager
    def _scores_as_stored(self) -> Iterator[None]:
        """The base class reads `scores` to save or load a state, which does not mean that the caller wants them."""
        self._copying_state = True
        try:
            yield
        finally:
            self._copying_state = False

    def __getstate__(self) -> Any:
        return super().__getstate__() | {"n_rs_seq": self._window, "checkpoint_bytes": self._budget}  # type: ignore[no-untyped-call]

    def _forget_checkpoints(self) -> None:
        self._checkpoints = Checkpoints()
        self._evaluated, self._text_from, self._parted = self.n_tokens, 0, False

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._forget_checkpoints()
        self._scores_missing = False

    def save_state(self) -> llama_cpp.LlamaState:
        with self._scores_as_stored():
            state, carried = super().save_state(), self._checkpoints.copy()
        if not self._logits_all:
            state.scores = state.scores[:1].copy()  # No row was ever written, and `load_state` repeats a single one.
        carried.thin_to(_CHECKPOINTS_IN_A_STATE)
        if self.cache is not None:  # A cache drops all of a state that exceeds its capacity.
            room = self.cache.capacity_bytes - state.llama_state_size - state.scores.nbytes - state.input_ids.nbytes
            checkpoints.evict_to_budget([carried], max(room, 0))
        # These are plain values, so that a pickled state also loads where llamaroll is not installed.
        vars(state)["_llamaroll"] = {
            "format": 1,
            "checkpoints": [(each.length, each.state) for each in carried.kept],
            "landmarks": carried.landmarks,
            "text_from": self._text_from,
            "all_scores": not self._scores_missing,
        }
        return state

    def load_state(self, state: llama_cpp.LlamaState) -> None:
        ours, rows = getattr(state, "_llamaroll", {}), len(self._stored_scores[: state.n_tokens])
        self._scores_missing = not (self._logits_all and ours.get("all_scores", len(state.scores) >= rows))
        if len(state.scores) not in (1, rows):  # only one of the two objects stores the logits of every position
            state = copy.copy(state)
            state.scores = np.resize(state.scores, (rows, self._n_vocab))
        with self._scores_as_stored():
            super().load_state(state)
        self._forget_checkpoints()
        if ours.get("format") == 1:
            self._checkpoints = Checkpoints(
                [Checkpoint(*each) for each in ours["checkpoints"]], dict(ours["landmarks"])
            )
            self._text_from = ours["text_from"]

    def _keep_all_scores(self) -> None:
        """With a drafter, start to store the logits of every position, as the base class would from the beginning."""
        if self.draft_model is not None and not self._logits_all:
            self._store_scores(every=True)

    def _store_scores(self, *, every: bool) -> None:
        self.scores = np.zeros((self._n_ctx if every else self.n_batch, self._n_vocab), np.single)
        self._logits_all, self._scores_missing = every, self.n_tokens > 0

    def _fill_scores(self) -> None:
        """Decode the tokens again if `scores` lacks some of their logits. That cannot be done for an image."""
        if not (self._logits_all and self._scores_missing) or self._text_from:
            return
        if self._ctx.ctx is None:
            raise ClosedError("this model is closed. Read `scores` before closing it, or pass logits_all=True.")
        tokens, kept, parted = self.input_ids[: self.n_tokens].tolist(), self._checkpoints, self._parted
        self.reset()
        # An open stream may still have to sample from the logits of its draft, so the last batch is a full one.
        for part in (tokens[: -self.n_batch], tokens[-self.n_batch :]):
            self._eval_with_checkpoints(part, is_prompt=False)
        self._checkpoints, self._parted = kept, parted

    def _create_completion(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(prompt := options.get("prompt"), str):
            self._require_fit(prompt)
        wanted = options.get("logprobs") is not None
        if wanted != self._logits_all and (wanted or self._scores_for_logprobs):
            self._store_scores(every=wanted)
            self._scores_for_logprobs = wanted
        self._max_tokens = max(options.get("max_tokens") or 0, 0)
        yield from super()._create_completion(*arguments, **options)

    def _checkpoint(self, *, temporary: bool = False) -> None:
        if self._budget and self.n_tokens:
            self._checkpoints.add(Checkpoint(self.n_tokens, self._memory.save()), temporary=temporary)
            checkpoints.evict_to_budget([self._checkpoints], self._budget)

    def _remove(self, seq: int, start: int, end: int) -> bool:
        """Stand in for `kv_cache_seq_rm`, and go back by a checkpoint where the window does not reach."""
        if seq > 0 or end >= 0:
            return bool(c.llama_memory_seq_rm(self._ctx.memory, max(seq, 0), start, end))
        start = max(start, 0)
        if self.n_tokens > self._evaluated:
            # A vision handler has decoded an image, and `input_ids` cannot be used to decode that again.
            self._evaluated = self._text_from = self.n_tokens
            self._checkpoint()
        if not self._memory.truncate(start):
            if self._text_from and not any(self._text_from <= each.length <= start for each in self._checkpoints.kept):
                return False
            self._checkpoints.go_back(self._memory, start, replay_window=self._replay_window)
            for at in range(self._memory.length(), start, self.n_batch):
                tokens = self.input_ids[at : min(start, at + self.n_batch)].tolist()
                self._batch.set_batch(batch=tokens, n_past=at, logits_all=False)
                self._ctx.decode(self._batch)
        self._parted |= self._next_is_prompt and start < self.n_tokens
        self._checkpoints.forget_after(start)
        self._checkpoints.note_cut(start)
        self._evaluated, self._text_from = min(self._evaluated, start), min(self._text_from, start)
        return True

    def generate(self, tokens: Sequence[int], *more: Any, **options: Any) -> Generator[int, Sequence[int] | None, None]:
        most, self._max_tokens = self._max_tokens or self._n_ctx, 0
        names = list(inspect.signature(super().generate).parameters)[1:]
        follower, options = self._following(dict(zip(names, more, strict=False)) | options)
        if not follower:
            yield from self._generate(tokens, options)
            return
        prompt = [*([] if options.pop("reset", True) else self._input_ids.tolist()), *tokens]
        for token in follower.run(
            lambda new: self._generate(prompt + new, options), min(most, self._n_ctx - len(prompt))
        ):
            if (yield token):
                raise ArgumentError("tokens cannot be sent into a text that follows a schema. Start another.")

    def _generate(self, tokens: Sequence[int], options: dict[str, Any]) -> Generator[int, Sequence[int] | None, None]:
        if options.get("stopping_criteria") is not None:
            self._keep_all_scores()
        steps, sent = super().generate(tokens, **options), None
        self._next_is_prompt = True
        while True:
            # The flags hold only during a step, so a stream that is paused or abandoned affects no other call.
            self._generating = True
            try:
                token = steps.send(sent)
            except StopIteration:
                return
            finally:
                self._next_is_prompt = self._generating = False
            sent = yield token

    def eval(self, tokens: Sequence[int]) -> None:
        is_prompt, self._next_is_prompt = self._next_is_prompt, False
        if not self._generating:
            self._keep_all_scores()
        elif not is_prompt:
            tokens = tokens[: self.n_batch]  # The sampler sees only one batch, so the rest of a draft is left out.
        self._fill_scores()
        self._eval_with_checkpoints(tokens, is_prompt=is_prompt)

    def _eval_with_checkpoints(self, tokens: Sequence[int], *, is_prompt: bool) -> None:
        verifying = self._generating and not is_prompt and len(tokens) > 1
        if not self._recurrent:
            self._eval(tokens, verifying=verifying)
            return
        self._remove(0, self.n_tokens, -1)
        start, end = self.n_tokens, self.n_tokens + len(tokens)
        stops: set[int] = set()
        # Only a prompt may be split, since a caller can want all the logits of any other batch.
        if is_prompt and len(tokens) > 1:
            ends = {token for token in set(tokens) if c.llama_vocab_is_eog(self._model.vocab, token)}
            # To answer a prompt again, the base class goes back to before its last token.
            new = tokens if self._replay_window else tokens[:-1]
            self._checkpoints.note_prompt(new, start, ends, parted=self._parted)
            stops = self._checkpoints.stops(start, end)
        elif not self._generating and len(tokens) > 1:
            stops = {end}
        self._parted = False
        if end > start and self._checkpoints.due(start):
            self._checkpoint()
        if verifying and len(tokens) - 1 > self._granted:
            self._checkpoint(temporary=True)
        for first, last in itertools.pairwise(sorted({start, end, *stops})):
            try:
                self._eval(tokens[first - start : last - start], verifying=verifying)
            finally:
                self._evaluated = self.n_tokens
            if last in stops:
                self._checkpoint()

    def _eval(self, tokens: Sequence[int], *, verifying: bool) -> None:
        """Verifying a draft needs the logits of each of its tokens. The sampler reads them from the context."""
        self._scores_missing |= not self._logits_all
        if self._logits_all or not verifying:
            super().eval(tokens)
            return
        start, end = self.n_tokens, self.n_tokens + len(tokens)
        self._ctx.kv_cache_seq_rm(-1, start, -1)
        self._batch.set_batch(batch=tokens, n_past=start, logits_all=True)
        self._ctx.decode(self._batch)
        self.input_ids[start:end], self.n_tokens, self._requires_eval = tokens, end, False
