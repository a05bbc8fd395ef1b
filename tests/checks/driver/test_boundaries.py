"""Wide windows: what is counted at their boundaries, and what a restore into another window must do."""

from pathlib import Path

import pytest

from llamaroll.checks.driver import runner
from llamaroll.checks.oracle.reference import Reference
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.scenario import parse
from llamaroll.native.context import Context
from llamaroll.native.library import NativeError


@pytest.fixture
def run(open_model):
    def run(text, *, compares_states=False):
        model, scenario = open_model("qwen35"), parse.parse(f"replay on; {text}", Path("s"))
        settings = scenario.variants()[0]
        reference = Reference(model, flash=False, threads=1, replay_window=settings.window * compares_states)
        reference.compares_states = compares_states
        reference._known.clear()
        return runner.run(model, reference, scenario.steps, settings, lambda step: None)

    return run


def test_each_boundary_is_counted_where_it_is_met(run):
    outcome = run(
        "window 20; decode 0:20; decode 0:15; fork 0 1; decode 0:1; save 0; decode 0:1; fork 0 2; rewind 0 19\n"
        "restore into 3; decode 0:2 1:2; rewind 3 21; rewind 2 21"
    )
    assert outcome.verdict is Verdict.EXACT
    assert {what[6:]: count for what, count in outcome.reached.items() if what.startswith("wide: ")} == {
        "batches of K": 1,
        "batches of 15": 1,
        "saves, just before the anchor's step": 1,
        "forks, just after the anchor's step": 1,
        "rewinds of K-1 accepted": 1,
        "rewinds across the anchor's step accepted": 1,
        "restores, just before the anchor's step": 1,
        "batches of sequences at different phases": 1,
        "batches of sequences at different phases, one deeply rewound": 1,
        "batches in which only some anchors step": 1,
        "rewinds of K+1 accepted": 1,
        "rewinds of K+1 refused": 1,
    }


@pytest.mark.parametrize(("tokens", "window"), [(40, 33), (17, 17), (40, 17)])
def test_no_window_may_refuse_a_state(run, monkeypatch, tokens, window):
    def refuse(*_, **__):
        raise NativeError("planted")

    monkeypatch.setattr(Context, "restore", refuse)
    outcome = run(f"window 24; decode 0:{tokens}; save 0; reopen window {window}; restore into 0")
    assert outcome.verdict is Verdict.REFUSED


def test_states_are_compared_in_a_wide_window_whatever_its_phase(run, monkeypatch):
    compared, state_error = [], Reference.state_error
    monkeypatch.setattr(Reference, "state_error", lambda *given: compared.append(len(given[1])) or state_error(*given))
    outcome = run("window 20; decode 0:30; decode 0:3; decode 0:20; rewind 0 18; decode 0:19", compares_states=True)
    assert (outcome.verdict, compared) == (Verdict.EXACT, [30, 75])
