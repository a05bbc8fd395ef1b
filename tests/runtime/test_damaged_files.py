"""Saved sequences with random damage."""

import hashlib
import tracemalloc

import numpy as np
import pytest

import llamaroll
from llamaroll.checks.scenario.damage import damaged

DIGEST = 32


@pytest.mark.parametrize("count", [300, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_damaged_file_is_refused_and_leaves_the_context_usable(load, tmp_path, count):
    context, path = load("qwen35").context(precise=True), tmp_path / "saved"
    with context.sequence() as sequence:
        sequence.extend(range(5, 14))
        sequence.save(path)
        expected = sequence.extend([7])
    data = path.read_bytes()
    tracemalloc.start()
    try:
        for seed in range(count):
            path.write_bytes(damaged(data, seed))
            with pytest.raises(llamaroll.SavedSequenceError):
                context.load(path)
        assert tracemalloc.get_traced_memory()[1] < 100 * len(data)
    finally:
        tracemalloc.stop()
    path.write_bytes(data)
    np.testing.assert_allclose(context.load(path).extend([7]), expected, atol=1e-4)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damage_under_a_valid_checksum_does_not_harm_other_sequences(load, tmp_path, count):
    context, path = load("qwen35").context(sequences=2, precise=True), tmp_path / "saved"
    bystander = context.sequence()
    bystander.extend(range(5, 14))
    bystander.save(path)
    expected, data, refused = bystander.extend([7]), path.read_bytes()[:-DIGEST], 0
    for seed in range(count):
        body = damaged(data, seed)
        path.write_bytes(body + hashlib.sha256(body).digest())
        try:
            context.load(path).close()
        except llamaroll.LlamarollError:
            refused += 1
    assert 0 < refused < count
    bystander.rewind(1)
    np.testing.assert_allclose(bystander.extend([7]), expected, atol=1e-4)
