"""Random programs over sequences, conversations, batches and tasks. Fresh decodes are the reference."""

import asyncio
import contextlib
import itertools
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import llamaroll
from llamaroll.checks.oracle.reference import distance
from llamaroll.native.context import Context

WHICH = st.integers(0, 2)
TOKENS = st.builds(lambda n, first: [20 + (first + i * i) % 300 for i in range(n)], st.sampled_from([1, 3, 60]), WHICH)
LETTERS = {"grammar": "root ::= [a-c]{9}"}
NUMBERS = {"schema": {"type": "array", "items": {"enum": [1, 22]}, "maxItems": 4}}
OPTIONS = st.builds(
    lambda *parts: {"temperature": 1} | {key: value for part in parts for key, value in part.items()},
    st.fixed_dictionaries({"seed": WHICH, "max_tokens": st.sampled_from([1, 10, 55])}),
    st.sampled_from([{}, {"repeat_penalty": 1.5}, LETTERS, LETTERS | {"ban": ["ab", "cca"]}, NUMBERS, {"stop": "e"}]),
    st.sampled_from([{}, {"logit_bias": {30: 2}, "logprobs": 1}, {"reject": lambda text: 2 * text.endswith("bc")}]),
    st.sampled_from([{}, *({"draft": llamaroll.PromptLookup(shortest=1), "depth": depth} for depth in (2, 7))]),
)


@contextlib.contextmanager
def interrupting(after):
    """Raises KeyboardInterrupt before or after some call into llama.cpp, or aborts a decode in the middle."""
    calls = itertools.count()

    def wrap(function):
        def wrapper(self, *arguments, **options):
            if next(calls) == after:
                if function.__name__ == "submit":
                    nodes = itertools.count()
                    with contextlib.suppress(llamaroll.LlamarollError), self._aborting(lambda: next(nodes) > 30):
                        function(self, *arguments, **options)
                raise KeyboardInterrupt
            result = function(self, *arguments, **options)
            if next(calls) == after:
                raise KeyboardInterrupt
            return result

        return wrapper

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        for name in ("submit", "save", "restore", "truncate"):
            patch.setattr(Context, name, wrap(getattr(Context, name)))
        yield


class Stubborn:
    def draft(self, tokens, count):
        return [30] * count


class Program(RuleBasedStateMachine):
    def __init__(self, model, options, path, seen):
        super().__init__()
        self.model, self.path, self.seen = model, path, seen
        self.context = model.context(window=4, sequences=6, checkpoint_bytes=1 << 20, precise=True, **options)
        self.reference = model.context(window=0, checkpoint_bytes=0, precise=True)
        self.sequences, self.chat = [self.context.sequence() for _ in range(3)], llamaroll.Conversation(self.context)
        self.tokens, self.messages = [[], [], []], []

    def teardown(self):
        """One more token shows whether any memory has gone wrong."""
        try:
            for i in range(3):
                self.sequences[i].extend([25])
                self.compare(self.sequences[i], self.sequences[i].tokens)
        finally:
            self.context.close(), self.reference.close()

    def expected(self, tokens, options):
        with self.reference.sequence() as fresh:
            fresh.extend(tokens)
            (reply := fresh.generate(**options | {"draft": None})).read()
            return reply

    @initialize(new=TOKENS)
    def begin(self, new):
        self.context.extend(dict.fromkeys(self.sequences, new))
        self.tokens = [new] * 3

    @rule(
        i=WHICH, back=st.sampled_from([0, 1, 4, 9, 70]), new=TOKENS | st.just([]), after=st.none() | st.integers(0, 9)
    )
    def move(self, i, back, new, after):
        wanted = self.tokens[i][: max(1, len(self.tokens[i]) - back)] + new
        with interrupting(after):
            self.seen[self.sequences[i].move_to(wanted).how] += 1
            self.tokens[i] = wanted

    @rule(i=WHICH, j=WHICH, saved=st.booleans())
    def copy(self, i, j, saved):
        self.sequences[i].save(self.path) if saved else None
        made = self.context.load(self.path) if saved else self.sequences[i].fork()
        self.sequences[j].close()
        self.sequences[j], self.tokens[j] = made, self.tokens[i]

    @rule(i=WHICH)
    def pin(self, i):
        with contextlib.suppress(llamaroll.ContextFullError):
            self.sequences[i].pin()

    @rule(i=WHICH, new=TOKENS)
    def score(self, i, new):
        with self.reference.sequence() as fresh:
            fresh.extend(self.tokens[i] + new[:-1])
            assert self.sequences[i].score(new)[-1].logprob == pytest.approx(fresh.score(new[-1:])[0].logprob, abs=1e-3)

    @rule(wishes=st.dictionaries(WHICH, OPTIONS, min_size=1), after=st.none() | st.integers(0, 40), tasks=st.booleans())
    def generate(self, wishes, after, tasks):
        """The generations are interrupted or their tasks cancelled, and then they go on."""
        replies = {i: self.sequences[i].generate(**options) for i, options in wishes.items()}

        async def main():
            running = [asyncio.create_task(reply.aread()) for reply in replies.values()]
            for _ in range(after or 0):
                await asyncio.sleep(0)
            running[0].cancel()
            await asyncio.wait(running)

        with interrupting(None if tasks else after):
            asyncio.run(main()) if tasks else llamaroll.Batch(replies.values()).read()
        self.seen["stopped"] += not all(reply.finish for reply in replies.values())
        for i, reply in replies.items():
            expected = self.expected(self.tokens[i], wishes[i])
            assert (reply.read(), reply.tokens) == (expected.text, expected.tokens)
            self.tokens[i] = self.tokens[i] + reply.tokens
            self.seen.update(reply.statistics.rewinds)

    @rule(i=WHICH, options=OPTIONS, pieces=st.sampled_from([3, 1, 6]))
    def cancel(self, i, options, pieces):
        """Where the last draft was rejected, the memory is left holding other tokens than the sequence."""
        options = {"draft": Stubborn(), "depth": 2} | options | {"max_tokens": 20}
        reply = self.sequences[i].generate(**options)
        list(itertools.islice(reply, pieces)), reply.cancel()
        assert self.expected(self.tokens[i], options).text.startswith(reply.read())
        self.tokens[i] = self.tokens[i] + reply.tokens

    @rule(words=st.sampled_from(["a", "b" * 60]), options=OPTIONS, way=st.sampled_from(["reply", "regenerate", "edit"]))
    def talk(self, words, options, way):
        if way == "edit" and self.messages:
            self.chat.edit(len(self.messages) // 4 * 2, None)
            del self.messages[len(self.messages) // 4 * 2 :]
        if way == "regenerate" and self.messages:
            reply, _ = self.chat.regenerate(**options), self.messages.pop()
        else:
            reply = self.chat.reply(words, **options)
            self.messages.append({"role": "user", "content": words})
        with llamaroll.Conversation(self.reference, self.messages) as fresh:
            (expected := fresh.reply(**options | {"draft": None})).read()
        assert (reply.read(), reply.tokens) == (expected.text, expected.tokens)
        self.messages.append(expected.message)
        self.seen.update(reply.statistics.rewinds)

    @precondition(lambda self: self.messages)
    @rule(saved=st.booleans())
    def copy_the_conversation(self, saved):
        self.chat.save(self.path) if saved else None
        with self.chat as old:
            self.chat = llamaroll.Conversation.load(self.context, self.path) if saved else old.fork()

    @rule(i=WHICH)
    def look(self, i):
        """This is no invariant, because reading the logits tidies up what the other rules have left pending."""
        self.compare(self.sequences[i], self.tokens[i])

    def compare(self, sequence, tokens):
        with self.reference.sequence() as fresh:
            assert distance(sequence.logits, fresh.extend(tokens)) < 1e-4

    @invariant()
    def the_lists_agree(self):
        assert ([each.tokens for each in self.sequences], self.chat.messages) == (self.tokens, self.messages)


@pytest.mark.parametrize(
    ("architecture", "context", "programs"),
    [
        ("qwen35", {}, 25),
        *(
            pytest.param(*case, 100, marks=pytest.mark.slow)
            for case in [
                ("qwen35", {}),
                ("qwen35", {"unified": True}),
                ("mamba2", {"mode": "snapshots"}),
                ("rwkv7", {}),
                ("rwkv7", {"mode": "snapshots"}),
                ("deepseek4", {}),
            ]
        ),
    ],
)
def test_random_programs_agree_with_fresh_decodes(chatting, tmp_path, architecture, context, programs):
    model, seen = chatting(architecture=architecture), Counter()
    limits = {"max_examples": programs, "stateful_step_count": 25, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        lambda: Program(model, context, tmp_path / "saved", seen),
        settings=settings(derandomize=True, deadline=None, database=None, **limits),
    )
    assert seen["window"] and seen["stopped"]
    assert seen["checkpoint"] or seen["start"]
