"""The tester, tested: each lie that a library could tell is planted in the binding, and must be caught."""

import functools
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from llamaroll._errors import LlamarollError
from llamaroll.checks.driver import damaged, jobs, runner, suite
from llamaroll.checks.oracle import inputs
from llamaroll.checks.oracle.reference import Reference, distance
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario import parse
from llamaroll.harness import lab, tested
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import NativeError, RefusedError


@pytest.fixture
def run(open_model):
    model = open_model("qwen35")
    reference = Reference(model, flash=False, threads=1)

    def run(text, **settings):
        script = parse.parse(text, Path("test")).steps
        return runner.run(model, reference, script, Settings(**settings), lambda step: None)

    return run


def test_a_refusal_fails_inside_the_reach_only(run, monkeypatch):
    def refuse(self, seq, length):
        raise RefusedError

    monkeypatch.setattr(Context, "truncate", refuse)
    assert run("decode 0:9; decode 0:5; rewind 0 4").verdict is Verdict.REFUSED
    assert run("decode 0:9; decode 0:5; decode 1:3; rewind 0 1").verdict is Verdict.REFUSED
    assert run("decode 0:9; decode 0:5; rewind 0 5").verdict is Verdict.EXACT
    assert run("decode 0:9; decode 0:6; rewind 0 1").verdict is Verdict.EXACT


def test_replay_mode_is_held_to_its_longer_reach(run, monkeypatch):
    monkeypatch.setattr(Context, "truncate", Mock(side_effect=RefusedError))
    assert run("decode 0:9; decode 0:1; fork 0 1; rewind 1 4", replay=True).verdict is Verdict.REFUSED
    assert run("decode 0:9; decode 0:1; fork 0 1; rewind 1 5", replay=True).verdict is Verdict.EXACT


@pytest.mark.parametrize(("said", "count"), [(1, 2), (9, 5)])
def test_a_reach_that_is_misreported_is_wrong(run, monkeypatch, said, count):
    monkeypatch.setattr(Context, "reach", lambda self, seq: said)
    assert run(f"decode 0:9; decode 0:5; rewind 0 {count}").kind == "query"


def test_a_rewind_that_does_nothing_is_wrong(run, monkeypatch):
    monkeypatch.setattr(Context, "truncate", lambda self, seq, length: None)
    outcome = run("decode 0:5; rewind 0 2; decode 0:1")
    assert (outcome.verdict, outcome.step, outcome.kind) == (Verdict.WRONG, 1, "length")


def test_a_state_damaged_by_the_last_step_is_found(run, monkeypatch):
    monkeypatch.setattr(Context, "keep", lambda self, seq: self.tensors.fill(0))
    outcome = run("decode 0:5; keep 0", dirty=0)
    assert (outcome.verdict, outcome.step, outcome.kind) == (Verdict.WRONG, 2, "logits")


def test_one_bit_of_state_is_found_by_same(run, monkeypatch):
    def flip(self, seq):
        data = self.tensors.read("cache_s_l0")
        self.tensors.write("cache_s_l0", bytes([data[0] ^ 1]) + data[1:])

    monkeypatch.setattr(Context, "keep", flip)
    assert run("decode 0:5; keep 0", dirty=0).verdict is Verdict.EXACT
    assert run("decode 0:5; save 0 as a partial; keep 0; same 0 a", dirty=0).kind == "bytes"


def test_where_noise_drowns_a_wrong_state_the_state_is_compared(open_model, monkeypatch):
    monkeypatch.setattr(Reference, "planted", lambda self: 1.0)
    monkeypatch.setattr("llamaroll.checks.oracle.reference._NOISE_MARGIN", 1e9)
    monkeypatch.setattr(
        "llamaroll.checks.oracle.reference._state_distance", lambda a, b: round(float(distance(a, b)), 4)
    )
    monkeypatch.setattr(Context, "keep", lambda self, seq: self.tensors.fill(0))
    model = open_model("qwen35")
    reference = Reference(model, flash=False, threads=1)
    assert (reference.of_logits.conclusive, reference.calibration.compared) == (False, "state")
    for text, kind in (("decode 0:5; rewind 0 2", ""), ("decode 0:5; keep 0", "state")):
        script = parse.parse(text, Path("test")).steps
        assert runner.run(model, reference, script, Settings(dirty=0), lambda step: None).kind == kind


def test_a_format_1_scenario_decodes_the_tokens_that_it_always_did(run, monkeypatch):
    seen, decode = [], Context.decode_rows
    monkeypatch.setattr(
        Context, "decode_rows", lambda self, rows, **how: seen.append(rows) or decode(self, rows, **how)
    )
    run("format 1; decode 0:3@7; rewind 0 1; decode 0:2@7")
    assert [[(row[1], row[2]) for row in rows] for rows in seen[:2]] == [
        [((0,), 95), ((1,), 105), ((2,), 108)],
        [((2,), 108), ((3,), 58)],
    ]


def test_an_image_has_the_positions_that_libmtmd_gives_it(open_model):
    model, chunk = open_model("qwen35"), parse.parse("decode 0:3x2", Path("test")).steps[0].chunks[0]
    image = inputs.of_chunk(model, chunk, before=(), text=0, position=9, adapter=0)
    assert [row[1] for row in inputs.rows(model, (0,), image)] == [(9, y, x, 0) for y in (9, 10) for x in (9, 10, 11)]
    assert image[-1].next_position == 12


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        ("decode 0:9; decode 0:2x2; rewind 0 1; decode 0:1", "rewinds over an image or a gap accepted"),
        ("decode 0:3v", "embedding inputs"),
        ("decode 0+1:3 1:2", "shared tokens"),
        ("decode 0:3 gap 2 at 1", "gaps"),
        ("decode 0:3 embeddings", "embedding outputs"),
        ("decode 0:3; adapter 100; decode 0:2; rewind 0 3", "adapter changes"),
        ("decode 0:9; remove 0 from 7 to 20", "closed ranges"),
        ("decode 0:9; shift 0 from 2 by 1", "shifts refused"),
    ],
)
def test_each_operation_of_format_2_is_exact_and_counted(run, text, feature):
    outcome = run(text, replay=True, unified=True)
    assert (outcome.verdict, outcome.reached[feature]) == (Verdict.EXACT, 1)


def test_only_plain_text_must_be_accepted(open_model, monkeypatch):
    model = open_model("qwen35")
    reference = Reference(model, flash=False, threads=1)
    monkeypatch.setattr(Context, "decode_rows", Mock(side_effect=NativeError))
    image, text = (
        runner.run(model, reference, parse.parse(text, Path("test")).steps, Settings(), lambda step: None)
        for text in ("decode 0:2x2", "decode 0:4")
    )
    assert (image.verdict, image.reached["images refused"], text.verdict) == (Verdict.EXACT, 1, Verdict.REFUSED)


def test_an_adapter_that_is_not_applied_is_wrong(run, monkeypatch):
    apply = Context.set_adapter
    monkeypatch.setattr(Context, "set_adapter", lambda self, *how: self.window or apply(self, *how))  # reference only
    assert run("adapter 50; decode 0:3").kind == "logits"


def test_embeddings_in_another_order_are_wrong(run, monkeypatch):
    read = Context.embeddings
    monkeypatch.setattr(Context, "embeddings", lambda self, count: read(self, count)[:: -1 if self.window else 1])
    assert run("decode 0:3 embeddings").kind == "embeddings"


def test_an_inexact_step_excuses_its_own_sequence_alone(run, monkeypatch):
    remove = Context.remove
    assert run("decode 0:9 1:9; remove 0 from 2 to 5; decode 0:1 1:1").verdict is Verdict.EXACT
    monkeypatch.setattr(Context, "remove", lambda self, seq, **span: [remove(self, each, **span) for each in (0, 1)])
    assert "sequence 1" in run("decode 0:9 1:9; remove 0 from 2 to 5; decode 0:1 1:1").detail


def test_a_damaged_state_must_not_take_much_memory(run, monkeypatch):
    text = "decode 0:3; save 0; restore into 1 damage 1"
    assert run(text).reached["damaged states"] == 1
    monkeypatch.setattr(damaged, "_SPARE_MEMORY", 32 << 20)
    monkeypatch.setattr(Context, "restore", lambda *_, **__: b"x" * (64 << 20))
    assert run(text).kind == "memory"


def test_an_empty_fork_must_log_an_error(run, monkeypatch):
    assert run("decode 0:9; fork 0 1 first 3").verdict is Verdict.EXACT
    monkeypatch.setattr(Context, "fork", lambda self, **_: None)
    assert run("decode 0:9; fork 0 1 first 3").kind == "silent"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_equal_nothing(value):
    row = np.array([[1, value]], np.float32)
    assert distance(row, row)[0] == np.inf


def aborts(lab):
    lab.beat(3)
    lab.library.c.ggml_abort(b"deep/inside.c", 7, b"planted")


def hangs(lab):
    time.sleep(600)


@pytest.mark.parametrize(("job", "words", "step"), [(aborts, "SIGABRT: inside.c:7: planted", 3), (hangs, "hung", None)])
def test_a_worker_outlives_an_abort_and_a_hang(patched, monkeypatch, job, words, step):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    job = getattr(__import__("test_runner"), job.__name__)  # by a name that the worker can import
    worker = Worker(patched, patience=3)
    try:
        with pytest.raises(CrashError, match=words) as crash:
            worker.call(job)
        assert crash.value.step == step
        assert worker.call(jobs.examine, tested.models(patched, ["qwen35"])[0].subjects[0]).window == 4
    finally:
        worker.close()


def test_what_does_not_load_is_not_checked(patched, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    broken = tested.TestedModel("mamba", "mamba", (lab.Subject(tmp_path / "broken.gguf"),), required=False)
    scenarios = parse.find(["isolation"])
    rows = suite.check(patched, [broken, *tested.models(patched, ["qwen35"])], scenarios).rows
    assert (bool(rows[0].not_checked), rows[0].cells) == (True, {})
    with pytest.raises(LlamarollError, match="none of the recurrent"):
        suite.check(patched, [broken, *tested.models(patched, ["llama"])], scenarios)


@pytest.mark.parametrize(("rows", "size", "conclusive"), [(1, 1, True), (2, 1, False), (1, np.nan, False)])
def test_one_unstable_position_does_not_set_the_tolerance(open_model, monkeypatch, rows, size, conclusive):
    def noisy(self, *arguments, **options):
        answer = fresh(self, *arguments, **options)
        noise = np.random.default_rng(0).normal(size=answer.outputs.shape) * answer.outputs.std(axis=1, keepdims=True)
        noise[:rows] *= 10 * size
        answer.outputs[:] += 0.04 * noise
        return answer

    fresh = Reference._fresh
    monkeypatch.setattr(Reference, "_fresh", noisy)
    monkeypatch.setattr(Reference, "planted", lambda self: 0.8)
    found = Reference(open_model("llama"), flash=False, threads=1).calibration
    assert (found.conclusive, found.tolerance < 0.2) == (conclusive, conclusive)


@pytest.fixture(params=["logits", "embeddings"])
def unsteady(request, open_model, monkeypatch):
    """Gives the rows that read as wrong when some are moved, on a model whose row 2 is ten times noisier than most."""

    def moved(logits, by):
        direction = np.random.default_rng(0).normal(size=logits.shape)
        return logits + np.c_[by] * direction / direction.std(axis=1, keepdims=True) * logits.std(axis=1, keepdims=True)

    def noisy(self, tokens, size, settings, **options):
        answer = fresh(self, tokens, size, settings, **options)
        if size < len(tokens):
            answer.outputs[:] = moved(answer.outputs, [0.43 if row == 2 else 0.04 for row in range(len(tokens))])
        return answer

    fresh = Reference._fresh
    monkeypatch.setattr(Reference, "_fresh", noisy)
    monkeypatch.setattr(Reference, "planted", lambda self: 0.79)
    reference, tokens = Reference(open_model("llama"), flash=False, threads=1), inputs.plain((5, 6, 7, 8))
    assert reference.calibration.conclusive
    embeddings = request.param == "embeddings"
    right = fresh(reference, tokens, len(tokens), Settings(), embeddings=embeddings).outputs
    error = reference.embeddings_error if embeddings else functools.partial(reference.logits_error, within=tokens)
    return lambda by: list(np.flatnonzero(error(tokens, moved(right, by))))


def test_an_unstable_position_excuses_itself_alone(unsteady):
    assert unsteady([0.05, 0.05, 0.6, 0.05]) == []
    assert unsteady([0.05, 0.2, 0.6, 0.2]) == [1, 3]


def test_no_noise_excuses_a_fault_as_large_as_the_planted_one(unsteady):
    assert unsteady([0, 0, 0.8, 0]) == [2]


@pytest.mark.parametrize(
    ("plain", "flash", "verdict"),
    [
        ("exact", "inconclusive", "exact"),
        ("inconclusive", "inconclusive", "inconclusive"),
        ("inconclusive", "exact", "inconclusive"),
        ("wrong", "inconclusive", "wrong"),
        ("exact", "wrong", "wrong"),
        (None, "inconclusive", "inconclusive"),
    ],
)
def test_a_narrow_cache_that_hides_the_planted_fault_leaves_the_verdict_to_the_others(plain, flash, verdict):
    found = {Settings(): plain, Settings(flash=True): flash}
    cell = suite.Cell([Outcome(Verdict(each), settings) for settings, each in found.items() if each])
    assert cell.verdict == verdict


@pytest.mark.parametrize("seats", [1, 2, 7, 33])
def test_every_model_is_dealt_a_variant_and_every_variant_is_dealt(seats):
    variants = parse.find(["isolation"])[0].variants()
    hands = [suite.dealt(variants, "isolation", seat, seats) for seat in range(seats)]
    assert all(hands)
    assert {each for hand in hands for each in hand} == set(variants)
    assert sum(map(len, hands)) == max(seats, len(variants))
