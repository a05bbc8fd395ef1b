"""Loads a model, which then tokenizes, opens contexts and generates."""

import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as List
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from llamaroll import _cpus
from llamaroll._errors import ArgumentError
from llamaroll.build.placement import Placement
from llamaroll.models import header, hub
from llamaroll.native import model as native_model
from llamaroll.native.common import Request
from llamaroll.native.library import Library
from llamaroll.runtime import arguments, build_choice
from llamaroll.runtime.api import messages as checked
from llamaroll.runtime.api import prompts, turn
from llamaroll.runtime.api.context import Context
from llamaroll.runtime.api.generation import Generation, Reader
from llamaroll.runtime.api.messages import AnyMessage, AnyTool
from llamaroll.runtime.api.reply import Reply, ReplyReader
from llamaroll.runtime.api.turn import ToolChoice, Turn
from llamaroll.runtime.generate import logprobs
from llamaroll.runtime.generate.drafting import MAX_DEPTH, ModelDrafter
from llamaroll.runtime.generate.form import Form
from llamaroll.runtime.generate.job import Job, SequenceAccess
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.options import CheckedOptions, Options
from llamaroll.runtime.generate.scoring import Scorer
from llamaroll.runtime.memory import checkpoints
from llamaroll.runtime.memory.engine import Guard, require_room
from llamaroll.runtime.memory.prompt_cache import PromptCache
from llamaroll.runtime.memory.weights import DEFAULT_WINDOW, MAX_SEQUENCES, Weights
from llamaroll.runtime.wrapper import Closing, Wrapper, unwrap


def load(
    model: str | os.PathLike[str],
    file: str | None = None,
    *,
    revision: str | None = None,
    gpu_layers: int = 0,
    backend: str | None = None,
    base: str | None = None,
    build: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    mtp_depth: int = 0,
    same_bits: bool | None = None,
) -> "Model":
    """Load a GGUF from a path, or `file` from a Hugging Face repository. The library is built on first use.

    A `gpu_layers` of -1 offloads every layer. With any layers to offload, `backend` defaults to this machine's GPU's.
    `build` names a folder that `llamaroll build` made, and replaces `backend` and `base`. A process holds one build,
    so without those three a later call uses the loaded one, and the first call uses the one that `llamaroll run` or
    `llamaroll env` chose, if that has patches.
    With `mtp_depth`, the MTP head is loaded too, and `draft="mtp"` drafts that many tokens with it.
    `same_bits` chooses between logits that do not depend on batches, drafts or threads, and stock's arithmetic.
    """
    gpu_layers = arguments.whole("gpu_layers", gpu_layers, -1)
    threads = _cpus.threads() if threads is None else arguments.whole("threads", threads, 1, 512)
    mtp = arguments.whole("mtp_depth", mtp_depth, 0, MAX_DEPTH)
    if same_bits is not None and not isinstance(same_bits, bool):
        raise ArgumentError(f"same_bits is {same_bits!r}. Pass True, False or None.")
    if build and (backend or base):
        raise ArgumentError("`build` takes a build as it is. Leave out `backend` and `base`.")
    if revision and not file:
        raise ArgumentError("`revision` is for a download. Pass a repository and a file, or leave it out.")
    path = hub.download_model(os.fspath(model), file, revision) if file else Path(model)
    header.architecture_of(path)
    path = header.files_of(path)[0]
    library = Library.load(build_choice.choose(folder=build, base=base, backend=backend, offload=bool(gpu_layers)))
    with ExitStack() as unless_returned:
        native = unless_returned.enter_context(native_model.Model(library, path, Placement(gpu_layers), mtp=mtp > 0))
        if mtp and not library.c.llama_model_n_layer_nextn(native.pointer):
            raise ArgumentError("this model has no MTP head. Leave out `mtp_depth`, and use another drafter.")
        weights = Weights(native, threads, on_cpu=not gpu_layers, mtp=mtp, same_bits=same_bits)
        if same_bits and not weights.same_bits:
            raise ArgumentError("`same_bits` needs a causal model on the CPU, and the default base. Leave it out.")
        made = Model(weights)
        library.raise_deferred()
        unless_returned.pop_all()
    return made


class Model(Wrapper[PromptCache], Closing):
    """A loaded model, which `load` returns. Closing it closes its contexts."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._vocabulary = weights, weights.vocabulary
        self._inner = self._cache = PromptCache(weights)
        self._scorer = Scorer(weights)
        self.vocabulary_size = weights.native.vocabulary

    def tokenize(self, text: str, *, start: bool = True, special: bool = True) -> list[int]:
        """With `start`, add the model's start token. With `special`, read control tokens in the text as such."""
        if not isinstance(text, str):
            raise ArgumentError(f"text is a {type(text).__name__}. Pass a str.")
        return self._vocabulary.tokenize(text, add_special=bool(start), parse_special=bool(special))

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        checked = arguments.tokens(tokens, self.vocabulary_size)
        return b"".join(self._vocabulary.piece(token, special=bool(special)) for token in checked).decode(
            errors="replace"
        )

    def context(
        self,
        *,
        window: int = DEFAULT_WINDOW,
        sequences: int | None = None,
        length: int | None = None,
        mode: Literal["replay", "snapshots"] | None = None,
        checkpoint_bytes: int = checkpoints.BUDGET,
        precise: bool = False,
        unified: bool = False,
    ) -> Context:
        """Open a context, in which the last `window` tokens of a sequence can be taken back without decoding.

        `mode` defaults to replay on the CPU, and to snapshots on a GPU. `precise` keeps the attention cache in F32,
        and asks for the same bits. `unified` gives the sequences one attention cache, which forks share.
        """
        window = arguments.whole("window", window, 0, 256)
        sequences = None if sequences is None else arguments.whole("sequences", sequences, 1, MAX_SEQUENCES)
        length = None if length is None else arguments.whole("length", length, 1, 2**30 // (sequences or 1))
        budget = arguments.whole("checkpoint_bytes", checkpoint_bytes, 0, 2**63)
        if mode not in (None, "replay", "snapshots"):
            raise ArgumentError(f'mode is {mode!r}. Pass "replay" or "snapshots".')
        guard = Guard(self._weights.native.library)
        engine = self._weights.engine(
            guard,
            length=length,
            window=window,
            sequences=sequences,
            mode=mode,
            budget=budget,
            precise=precise,
            unified=bool(unified),
        )
        return Context(self._weights, engine, window)

    def generate(self, prompt: str | Iterable[int], **options: Unpack[Options]) -> Generation:
        """Continue a text. The model remembers its recent prompts, and does not decode a shared prefix again."""
        tokens, wanted = self._prompt(prompt), CheckedOptions(options)
        return Generation(Reader(self._job(tokens, wanted, heal=isinstance(prompt, str))))

    def score(
        self, prompt: str | Iterable[int], continuations: Iterable[str | Iterable[int]], *, top: int = 0
    ) -> list[list[Logprob]]:
        """Return how likely each token of each continuation is after the prompt. What they share is decoded once.

        A text is tokenized together with a text prompt. If that changes the prompt's last tokens, every result
        begins with those, so that the sums can be compared.
        """
        top, tokens = arguments.whole("top", top, 0, logprobs.MAX_TOP), self._prompt(prompt)
        given = checked.list_of("continuations", continuations)
        if not isinstance(prompt, str) and any(isinstance(each, str) for each in given):
            raise ArgumentError("a text can only continue a text. Pass the prompt as text, or only tokens.")
        joints = [
            prompts.continued(self._vocabulary, str(prompt), tokens, each, self._weights.trained_length)
            if isinstance(each, str)
            else (len(tokens), arguments.tokens(each, self.vocabulary_size))
            for each in given
        ]
        if not (shared := min((kept for kept, _ in joints), default=len(tokens))):
            raise ArgumentError("a text's first token has no odds. Pass a prompt that ends with a whole token.")
        return self._scorer.score(tokens[:shared], [tokens[shared:kept] + new for kept, new in joints], top)

    def _prompt(self, prompt: str | Iterable[int]) -> list[int]:
        if not isinstance(prompt, str):
            return arguments.tokens(prompt, self.vocabulary_size)
        prompts.require_fit(self._vocabulary, prompt, self._weights.trained_length)
        return self.tokenize(prompt)

    def chat(
        self,
        messages: Iterable[AnyMessage],
        *,
        tools: Iterable[AnyTool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Reply to messages, or continue the last if it is the assistant's. Earlier turns are not decoded again."""
        weights, wanted = self._weights, CheckedOptions(options, chat=True)
        schemas = turn.schemas_of(weights, described := checked.tools(tools))
        request = Request(checked.messages(messages), described, checked.variables(variables))
        request = turn.continuing(replace(request, parallel_tool_calls=bool(parallel_tool_calls)))
        prompts.require_room_for(weights.vocabulary, request, weights.trained_length)
        made = Turn(weights, request, schemas, tool_choice, wanted)
        prompt = turn.tokens_of(weights, made.prompt, weights.trained_length)
        return Reply(ReplyReader(self._job(prompt, wanted, made.form, heal=request.resume), made))

    def _job(self, prompt: list[int], options: CheckedOptions, form: Form | None = None, *, heal: bool) -> Job:
        self._weights.native.pointer  # noqa: B018 (this raises if the model is closed)
        require_room(len(prompt), self._weights.trained_length)
        cache, length = self._cache, len(prompt) + options.max_tokens
        access = SequenceAccess(cache.guard, lambda job: cache.lane(job.tokens, length, job), None)
        return Job(self._weights, access, prompt, options, form=form, heal=heal)

    def close(self) -> None:
        with self._cache.guard.exclusive():
            self._weights.close()
            self._cache.clear()


class DraftModel(Wrapper[ModelDrafter]):
    """Drafts a small model's greedy tokens. It uses the prompt cache that the small model keeps for `generate`."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise ArgumentError("DraftModel takes a model from llamaroll.load.")
        self._inner = ModelDrafter(unwrap(model))

    def draft(self, tokens: List[int], count: int) -> list[int]:
        return self._inner.draft(tokens, count)
