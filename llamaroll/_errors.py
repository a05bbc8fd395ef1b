"""The errors that a caller can catch, and that the command line turns into one line and exit status 2."""

import difflib
from collections.abc import Iterable


class LlamarollError(Exception):
    """Misuse or a broken environment. The message gives the cause, then the next step."""


def unknown(kind: str, name: str, known: Iterable[str]) -> LlamarollError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
    return LlamarollError(f"unknown {kind} {name!r}. {hint}")


class ArgumentError(LlamarollError, ValueError):
    """An argument is of the wrong kind, or out of range."""


class TokenError(ArgumentError):
    """A token is outside the vocabulary."""


class RewindError(ArgumentError):
    """A rewind would go past the start of its sequence."""


class VocabularyError(LlamarollError):
    """A model has no tokenizer or chat template, or a drafter's vocabulary is not its target's."""


class ContextFullError(LlamarollError):
    """A sequence would grow longer than its context holds, or pinned checkpoints would exceed their budget."""


class NoFreeSequenceError(LlamarollError):
    """All of a context's sequences are in use."""


class ConcurrentUseError(LlamarollError):
    """A second thread entered a context, or a sequence or conversation changed under its open generation."""


class SavedSequenceError(LlamarollError):
    """A file is not a saved sequence, is damaged, or is another model's."""
