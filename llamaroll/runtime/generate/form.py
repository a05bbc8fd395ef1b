"""What a generation's text has to look like, apart from bans and stops."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from llamaroll.native.common import Grammar, Piece
from llamaroll.runtime.generate import guide, next_token
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.schema import Complaint
from llamaroll.runtime.memory.weights import Weights


def joined(pieces: Sequence[Piece]) -> str:
    return "".join(text for text, _ in pieces)


@dataclass(frozen=True)
class Form:
    visible: Container[int] = ()
    """The control tokens that show in the text."""
    grammar: Callable[[str], Grammar] | None = None
    """It gives llama.cpp's grammar, for a reply that first writes this end of its prompt again."""
    heals: bool = True
    """Whether the prompt's last tokens may be taken back."""
    rules: str = ""
    """Rules in llguidance's Lark, of which one is named `answer`."""
    strict: str = ""
    """Stricter rules, if `rules` leave the bounds of numbers to the judge. Text that breaks them is held back."""
    reply: str = "answer"
    """The Lark rule of the whole text, and any others that it needs."""
    answer: Callable[[Sequence[Piece]], str] = joined
    """It gives the part of the text that the reader is shown."""
    judge: Callable[[Sequence[Piece]], Complaint | None] | None = None
    """It gets the text when the model ends it. After a complaint, the text goes back and is sampled again."""
    ends: Container[str] = ()
    """The stop strings that count as the model's ending the text."""
    held: bool = False
    """Whether the text is held back until it has been judged."""
    hidden: bool = False
    """Whether the reader does not show the parts that are judged, so that they can be taken back at any time."""

    def lark(self, rules: str, lead: str) -> str:
        """Return the whole grammar for `rules` or `strict`. `lead` is the prompt's text that was taken back."""
        return f"start: {guide.literal(lead)} reply\nreply: {self.reply}\n{rules}"


def form_of(weights: Weights, options: CheckedOptions) -> Form:
    """Return the form that the options ask for. A grammar reads a control token as its text, so those show."""
    everything = range(weights.native.vocabulary)
    if options.grammar:
        return Form(everything, functools.partial(next_token.grammar_of, weights, options.grammar))
    if options.regex or options.choices:
        text = guide.rule_of_regex(options.regex) if options.regex else guide.one_of(options.choices)
        return Form(everything, rules=f"answer: TEXT\nTEXT: {text}")
    if not (schema := options.schema):
        return Form()

    def judge(pieces: Sequence[Piece]) -> Complaint | None:
        return schema.complaint(text := joined(pieces), text, 0)

    # A value has countless spellings, so the tries at one that is likely and refused would never run out.
    strict, exact, loose = guide.rules_of(schema, space=None) if options.retries else guide.rules_of(schema)
    stricter = f"answer: {strict}" * (strict != loose)
    return Form(everything, rules=f"answer: {loose}", strict=stricter, judge=judge, held=not exact)
