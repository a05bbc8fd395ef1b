"""The patched server under the fuzzer."""

import pytest
import support

from llamaroll.checks.server.fuzz import campaign

MARKS = ["requests that reused a prefix", "cancellations", "slot restores", "changes of the adapter's scale"]
MARKS += ["draft tokens accepted", "draft tokens rejected", "tokens compared after sampling"]
MARKS += ["checks of the checkpoints' bytes", *(f'rewinds_total{{kind="{kind}"}}' for kind in ("window", "checkpoint"))]


def test_a_short_run_finds_nothing(server_build):
    found = campaign.fuzz(server_build, seed=7, requests=480, jobs=2)
    assert found.findings == []
    assert [mark for mark in MARKS if not found.reached[mark]] == []
    assert set(found.requests_by_model) == set(campaign.ARCHITECTURES)


@pytest.mark.slow
def test_a_long_run_finds_nothing(server_build, tmp_path):
    found = support.report("fuzz-server", *support.QUICKLY, "--seed", 2026, "--requests", 20_000, "-o", tmp_path)
    assert found["findings"] == []
    assert found["reached"]["requests"] >= 20_000
    assert [mark for mark in MARKS if found["reached"][mark] < 100] == []


@pytest.mark.slow
def test_the_cache_reuse_bug_is_found_unaided(tmp_path):
    without = ("--without", "cache-reuse-recurrent", *support.QUICKLY)
    found = support.report("fuzz-server", *without, "--seed", 1, "--findings", 1, "-o", tmp_path, status=1)
    print(found["seconds"], found["reached"]["requests"], found["findings"])
    [file] = tmp_path.glob("*.json")
    assert "--cache-reuse" in file.read_text()
