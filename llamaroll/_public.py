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
from llamaroll.runtime.batch import Batch
from llamaroll.runtime.context import Context, Rewind, Sequence
from llamaroll.runtime.conversation import Conversation
from llamaroll.runtime.drafters import Drafter, PromptLookup
from llamaroll.runtime.generation import Generation
from llamaroll.runtime.logprobs import Logprob
from llamaroll.runtime.model import DraftModel, Model, load
from llamaroll.runtime.options import Options
from llamaroll.runtime.reply import Reply, ToolCall
from llamaroll.runtime.statistics import Statistics

__all__ = [
    "ArgumentError",
    "Batch",
    "ClosedError",
    "ConcurrentUseError",
    "Context",
    "ContextFullError",
    "Conversation",
    "DraftModel",
    "Drafter",
    "Generation",
    "LlamarollError",
    "Logprob",
    "Model",
    "NoFreeSequenceError",
    "OffloadError",
    "Options",
    "PromptLookup",
    "Reply",
    "Rewind",
    "RewindError",
    "SavedSequenceError",
    "Sequence",
    "Statistics",
    "TokenError",
    "ToolCall",
    "VocabularyError",
    "load",
]
