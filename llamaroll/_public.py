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
from llamaroll.runtime.api.batch import Batch
from llamaroll.runtime.api.context import Context, Rewind, Sequence
from llamaroll.runtime.api.conversation import Conversation
from llamaroll.runtime.api.generation import Generation
from llamaroll.runtime.api.model import DraftModel, Model, load
from llamaroll.runtime.api.reply import Reply, ToolCall
from llamaroll.runtime.generate.drafting import Drafter, PromptLookup
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.options import Options
from llamaroll.runtime.generate.schema import SchemaError
from llamaroll.runtime.generate.statistics import Statistics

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
    "SchemaError",
    "Sequence",
    "Statistics",
    "TokenError",
    "ToolCall",
    "VocabularyError",
    "load",
]
