"""Generation end to end."""

import pytest
import support

from llamaroll.bench import serving

pytestmark = pytest.mark.slow


def test_only_the_chosen_rows_of_the_python_api_are_timed(stock):
    chosen = "--hybrid", "talking-large", "--task", "copy", "--program", "python", "--draft", 16
    found = support.report("bench", "--end-to-end", "--seconds", 0, "--threads", 1, *chosen)
    assert found["model"] == "talking-large"
    assert [(each["text"], each["way"]) for each in found["speeds"]] == [
        ("copy and edit", "Python, plain"),
        ("copy and edit", "Python, prompt lookup"),
    ]


def test_the_large_hybrid_copies_so_that_n_gram_drafts_are_accepted(server_build):
    plan = serving.Plan(1, 0, "talking-large", ["copy"], ["replay"])
    plain, drafted = serving.servers(server_build, server_build, plan)
    assert (plain.way, plain.over_plain, plain.rejected) == ("stock, plain", 1, None)
    assert drafted.way == "ours, n-gram, replay"
    assert drafted.rejected < 0.5
