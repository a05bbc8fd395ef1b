"""What a generation's text has to look like, apart from bans and stops."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from llamaroll.native.common import Grammar, Piece
from llamaroll.runtime.generate import guide, next_token
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.schema import Complaint
from llamaroll.runtime.memory.weights import Weights


@dataclass(frozen=True)
class Form:
    visible: Container[int] = ()
    """The control tokens that show in the text."""
    grammar: Grammar | None = None
    lark: str = ""
    """A grammar for llguidance."""
    judge: Callable[[Sequence[Piece]], Complaint | None] | None = None
    """It gets the text when the model ends it. After a complaint, the text goes back and is sampled again."""
    ends: Container[str] = ()
    """The stop strings that count as the model's ending the text."""
    held: bool = False
    """Whether the text is held back until it has been judged."""
    hidden: bool = False
    """Whether the reader does not show the parts that are judged, so that they can be taken back at any time."""


def form_of(weights: Weights, options: CheckedOptions) -> Form:
    """Return the form that the options ask for. A grammar reads a control token as its text, so those show."""
    everything = range(weights.native.vocabulary)
    if options.grammar:
        return Form(everything, next_token.grammar_of(weights, options.grammar))
    if not (schema := options.schema):
        return Form()

    def judge(pieces: Sequence[Piece]) -> Complaint | None:
        text = "".join(text for text, _ in pieces)
        return schema.complaint(text, text, 0)

    rule, exact = guide.rule_of(schema)
    return Form(everything, lark=f"start: answer\nanswer: {rule}", judge=judge, held=not exact)
