"""The names that the package exports."""

from llamaroll._errors import (
    ArgumentError,
    ConcurrentUseError,
    ContextFullError,
    LlamarollError,
    NoFreeSequenceError,
    RewindError,
    SavedSequenceError,
    TokenError,
    VocabularyError,
)
from llamaroll.native.library import ClosedError
from llamaroll.native.model import OffloadError
from llamaroll.runtime.context import Context, Rewind, Sequence
from llamaroll.runtime.drafters import Drafter, PromptLookup
from llamaroll.runtime.generation import Generation
from llamaroll.runtime.model import DraftModel, Model, load
from llamaroll.runtime.statistics import Statistics

__all__ = [
    "ArgumentError",
    "ClosedError",
    "ConcurrentUseError",
    "Context",
    "ContextFullError",
    "DraftModel",
    "Drafter",
    "Generation",
    "LlamarollError",
    "Model",
    "NoFreeSequenceError",
    "OffloadError",
    "PromptLookup",
    "Rewind",
    "RewindError",
    "SavedSequenceError",
    "Sequence",
    "Statistics",
    "TokenError",
    "VocabularyError",
    "load",
]
