import itertools

import pytest

from llamaroll.runtime.memory.checkpoints import MAX_PER_SEQUENCE, Checkpoint, Checkpoints, evict_to_budget


def positions(checkpoints):
    return [each.length for each in checkpoints.kept]


def test_a_prompt_stops_at_its_landmarks_and_more_often_near_its_end():
    checkpoints = Checkpoints()
    checkpoints.note_prompt([0, 9, 0, 9, 0, 9, *[0] * 2094], 100, {9}, parted=True)
    assert checkpoints.stops(0, 2200) == {100, 104, 106, 512, 1024, 1536, 1792, 2048, 2112, 2200}
    assert checkpoints.stops(2100, 2200) == {2200}
    assert (checkpoints.due(3), checkpoints.due(48)) == (False, True)


@pytest.mark.parametrize(
    ("landmarks", "count", "kept"),
    [
        ({}, 4, [200, 300, 400, 500]),
        ({}, 3, [300, 400, 500]),
        ({}, 1, [500]),
        ({"junction": 100}, 2, [100, 500]),
        ({"junction": 100}, 1, [500]),
    ],
)
def test_the_cheapest_loss_goes_first(landmarks, count, kept):
    checkpoints = Checkpoints([Checkpoint(length, b"x") for length in range(100, 600, 100)], landmarks)
    evict_to_budget([checkpoints, checkpoints.copy()], count)
    assert positions(checkpoints) == kept


def test_going_back_costs_a_share_of_the_distance():
    checkpoints = Checkpoints()
    for length in range(48, 48_001, 48):
        checkpoints.add(Checkpoint(length, b""))
    assert len(checkpoints.kept) == MAX_PER_SEQUENCE
    for before, after in itertools.pairwise([0, *positions(checkpoints)]):
        assert after - before <= (48_000 - after) / 2 + 64
