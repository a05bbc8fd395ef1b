"""llama.cpp's penalties for repeated tokens."""

from collections.abc import Sequence

from llamaroll.native.context import Logits
from llamaroll.native.library import Library


def apply(library: Library, logits: Logits, recent: Sequence[int], penalties: tuple[float, float, float]) -> None:
    """Lower the logits of the `recent` tokens in place, by the repeat, frequency and presence penalties."""
    c, ffi, tokens = library.c, library.ffi, list(set(recent))
    settings = len(logits), len(recent), *penalties
    wanted = len(ffi.typeof(c.llama_sampler_init_penalties).args)  # older libraries do not take the vocabulary's size
    with ffi.gc(c.llama_sampler_init_penalties(*settings[-wanted:]), c.llama_sampler_free) as sampler:
        for token in recent:
            c.llama_sampler_accept(sampler, token)
        data = ffi.new("llama_token_data[]", [*zip(tokens, logits[tokens].tolist(), strict=True)])
        c.llama_sampler_apply(sampler, ffi.new("llama_token_data_array *", (data, len(tokens), -1, False)))
        logits[tokens] = [each.logit for each in data]
