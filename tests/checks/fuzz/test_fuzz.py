import shlex

import pytest
import support

from llamaroll.models.architectures import KEYS

REACHED = [
    "aborted decodes",
    "decodes beside a pending rewind",
    "decodes past a sliding window",
    "failed restores",
    "forks with a rewind pending",
    "partial restores",
    "ragged decodes",
    "ranged forks",
    "restores from files",
    "rewinds accepted at the limit",
    "rewinds accepted after a rewind",
    "rewinds refused",
    "saves with a rewind pending",
    "steps in replay mode",
    "whole-context restores",
]
MIXED = [
    "adapter changes",
    "bad sequence ids",
    "closed ranges",
    "decodes of inexact sequences",
    "embedding inputs",
    "embedding outputs",
    "gaps",
    "images",
    "shared tokens",
    "shifts",
    "steps with a quantized cache",
    "steps with flash attention",
]
"""The operations beyond plain text. These counts leave out the refusals."""
MOMENTS = ["just before the anchor's step", "just after the anchor's step", "with a deep rewind pending"]
BOUNDARIES = [
    *(f"rewinds of {depth:>2} accepted" for depth in range(1, 19)),
    "rewinds of K-1 accepted",
    "rewinds of K accepted",
    "rewinds of K+1 refused",
    "rewinds across the anchor's step accepted",
    *(f"batches of {size}" for size in (15, 16, 17, 18, "K-1", "K", "K+1", "K+15", "K+16", "K+17", "K+18", "2K+40")),
    *(f"{what}, {when}" for what in ("forks", "saves", "restores") for when in MOMENTS),
    "restores into a wider window accepted",
    "restores into a narrower window accepted",
    "restores into a narrower window folded",
    "runs of single tokens that wrap the ring",
    "batches of sequences at different phases, one deeply rewound",
    "batches in which only some anchors step",
]
"""The boundaries of a wide window."""


@pytest.fixture
def fuzz(tmp_path):
    def fuzz(*arguments, status=0):
        found = support.report("fuzz", "--out", tmp_path, *arguments, status=status)
        print({key: found[key] for key in ("seconds", "reached", "findings")})
        return found

    return fuzz


def test_a_seeded_run_reaches_everything_and_finds_nothing(fuzz):
    found = fuzz("--seed", 1, "--steps", 20_000)
    assert found["steps_by_model"].keys() == KEYS.keys()
    assert [what for what in REACHED + MIXED if found["reached"].get(what, 0) < 20] == []
    assert [what for what in BOUNDARIES if f"wide: {what}" not in found["reached"]] == []


def windows_of(found):
    return {int(what.split()[-1]) for what in found["reached"] if "with a window of" in what}


def test_a_run_keeps_to_the_given_windows(fuzz):
    found = fuzz("--arch", "lfm2", "--mode", "replay", "--window", "19,20", "--seed", 1, "--steps", 500)
    assert windows_of(found) == {19, 20}
    assert "is no window" in support.error("fuzz", "--window", 257)


@pytest.mark.slow
def test_wide_windows_meet_every_boundary_and_find_nothing(fuzz):
    found = fuzz("--mode", "replay", "--window", "wide", "--seed", 2026, "--steps", 60_000)
    assert windows_of(found) == {16, 17, 24, 33, 64, 256}
    carried = [f"restores into a wider window, {when}" for when in MOMENTS]
    assert [what for what in BOUNDARIES + carried if found["reached"].get(f"wide: {what}", 0) < 10] == []


@pytest.mark.slow
def test_a_failure_is_shrunk_saved_and_runs_again(fuzz):
    found = fuzz("--stock", "--arch", "qwen35", "--seed", 1, "--steps", 50_000, "--findings", 6, status=1)["findings"]
    assert {"wrong", "crashed"} <= {finding["verdict"] for finding in found}
    for finding in found:
        assert len(finding["steps"]) <= 10
        again = shlex.split(finding["command"])[2:]
        assert list(support.verdicts(*again, status=1).values()) == [finding["verdict"]]
        assert list(support.verdicts("--arch", "qwen35", "--scenario", finding["file"]).values()) == ["exact"]


def test_a_run_that_reaches_no_rewind_is_no_pass(tmp_path):
    assert "no rewind" in support.error("fuzz", "--arch", "qwen35", "--seconds", 1e-9, "--out", tmp_path)


ABORTING = """
from llamaroll.native.context import Context

def make(self, model, settings, *, original=Context.__init__, **options):
    if {condition}:
        model.library.c.ggml_abort(b"context.c", 7, b"planted")
    original(self, model, settings, **options)

Context.__init__ = make
"""


@pytest.mark.parametrize("condition", [pytest.param("settings.replay", marks=pytest.mark.slow), "True"])
def test_an_abort_while_making_the_context_is_a_finding(patched, tmp_path, condition):
    (tmp_path / "sitecustomize.py").write_text(ABORTING.format(condition=condition))
    options = {"env": {"PYTHONPATH": str(tmp_path)}, "status": 1, "timeout": 120}
    found = support.report("fuzz", "--arch", "qwen35", "--steps", 50, "--out", tmp_path, **options)
    [finding] = found["findings"]
    assert "SIGABRT: context.c:7: planted" in finding["detail"]
    assert (found["reached"].get("steps", 0) >= 50) == (condition != "True")  # the other mode is still fuzzed
    assert list(support.verdicts(*shlex.split(finding["command"])[2:], **options).values()) == ["crashed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "needed"),
    [
        ("recurrent-fork-pending", {"rewind", "fork"}),
        ("recurrent-moved-cell", {"rewind"}),
        ("state-pending-copy", {"fork", "save", "restore"}),
    ],
)
def test_a_missing_fix_is_found_unaided(fuzz, patch, needed):
    without = ("--without", patch, "--quick-build")
    found = fuzz(*without, "--seed", 1, "--steps", 60_000, "--findings", 6, status=1)["findings"]
    wrong = [finding["steps"] for finding in found if finding["verdict"] == "wrong"]
    assert any(needed <= {step.split()[0] for step in steps} for steps in wrong)
    assert max(len(finding["steps"]) for finding in found) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "steps"),
    [((), 1_080_000), (("--base", "0.3.35"), 200_000), (("--sanitize",), 15_000)],
    ids=["default", "0.3.35", "sanitized"],
)
def test_a_long_run_finds_nothing(fuzz, choice, steps):
    found = fuzz(*choice, "--seed", 2026, "--steps", steps)
    assert found["reached"]["steps"] >= steps
    assert choice or found["reached"]["steps in replay mode"] >= 500_000
    assert found["not_checked"] == {}
    assert choice or [what for what in MIXED if found["reached"].get(what, 0) < 1000] == []


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        (("--arch", "qwen35,deepseek4,lfm3"), 900),
        pytest.param((), 100_000, marks=pytest.mark.slow),
        pytest.param(("--sanitize",), 10_000, marks=pytest.mark.slow),
    ],
    ids=["short", "long", "sanitized"],
)
def test_damaged_states_do_no_harm(fuzz, choice, count):
    reached = fuzz(*choice, "--seed", 2026, "--damaged", count)["reached"]
    assert reached["damaged states"] >= count
    assert reached["damaged states refused"] > count / 2
    assert reached["damaged states accepted"] > 0


WRONG_AFTER_A_DEEP_REWIND = """
from llamaroll.native.context import Context

def truncate(self, seq, *, length, original=Context.truncate):
    if self.replay and seq >= 0 and length > 1 and 16 < self.length(seq) - length < self.reach(seq):
        original(self, seq, length=length - 1)
        self.decode({seq: [0]})
    else:
        original(self, seq, length=length)

Context.truncate = truncate
"""


@pytest.mark.slow
def test_a_fault_that_needs_a_deep_rewind_is_found_and_shrunk(patched, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_AFTER_A_DEEP_REWIND)
    options = {"env": {"PYTHONPATH": str(tmp_path)}, "status": 1}
    chosen = "--arch", "mamba2", "--seed", 1, "--steps", 5000, "--findings", 1
    finding = support.report("fuzz", *chosen, "--out", tmp_path, **options)["findings"][0]
    assert len(finding["steps"]) <= 6
    assert any(step.startswith("rewind") and step.endswith(" 17") for step in finding["steps"])
    assert list(support.verdicts(*shlex.split(finding["command"])[2:], **options).values()) == ["wrong"]
