"""The patched server under the fuzzer."""

import pytest
import support

from llamaroll.checks.server.fuzz import campaign, draw

MARKS = ["requests that reused a prefix", "cancellations", "slot restores", "changes of the adapter's scale"]
MARKS += ["draft tokens accepted", "draft tokens rejected", "tokens compared after sampling"]
MARKS += ["checks of the checkpoints' bytes", *(f'rewinds_total{{kind="{kind}"}}' for kind in ("window", "checkpoint"))]
MARKS += ["completions that outlived the first", "evictions from the prompt cache"]
SHIFTS = ["prompts shifted by --cache-reuse", "tokens compared after a context shift"]
SHIFTS += ["context shifts in one of several completions"]
FILES = ["slot restores of damaged files refused", "restarts", "wakes from sleep"]
ENDS = ["replies that reached the context's end", "requests sampled on the backend", "draft tokens accepted"]
IMAGES = ["requests with images that reused a prefix", "cache_disk_hits_total", "slot erases with the disk cache on"]


def test_a_short_run_finds_nothing(server_build):
    found = campaign.fuzz(server_build, seed=7, requests=560, jobs=2)
    assert found.findings == []
    assert [mark for mark in MARKS if not found.reached[mark]] == []
    assert set(found.requests_by_model) == set(campaign.ARCHITECTURES)


@pytest.mark.parametrize(
    ("architecture", "use", "marks"),
    [
        ("llama", ["cache-reuse", "context-shift", "n-cmpl", "n-cmpl-shift", "overlap"], SHIFTS),
        ("qwen35", ["save", "damage", "restart", "sleep"], FILES),
        pytest.param("qwen35", ["drafts", "samplers", "backend-sampling", "context-end"], ENDS, marks=pytest.mark.slow),
        pytest.param("qwen35", ["images", "disk"], IMAGES, marks=pytest.mark.slow),
    ],
)
def test_rare_features_are_reached_and_find_nothing(server_build, architecture, use, marks):
    avoid = draw.FEATURES.keys() - use
    found = campaign.fuzz(
        server_build, seed=7, requests=240, architectures=[architecture], use=use, avoid=avoid, jobs=2
    )
    assert found.findings == []
    assert [mark for mark in marks if not found.reached[mark]] == []


@pytest.mark.slow
def test_a_long_run_finds_nothing(server_build, tmp_path):
    found = support.report("fuzz-server", "--quick-build", "--seed", 2026, "--requests", 20_000, "-o", tmp_path)
    assert found["findings"] == []
    assert found["reached"]["requests"] >= 20_000
    assert [mark for mark in MARKS if found["reached"][mark] < 100] == []
    assert [mark for mark in SHIFTS + FILES + ENDS + IMAGES if found["reached"][mark] < 10] == []


@pytest.mark.slow
def test_the_cache_reuse_bug_is_found_unaided(tmp_path):
    without = ("--without", "cache-reuse-recurrent", "--quick-build")
    found = support.report("fuzz-server", *without, "--seed", 1, "--findings", 1, "-o", tmp_path, status=1)
    print(found["seconds"], found["reached"]["requests"], found["findings"])
    [file] = tmp_path.glob("*.json")
    assert "--cache-reuse" in file.read_text()


@pytest.mark.slow
def test_a_shift_of_shared_cells_is_found_unaided(tmp_path):
    """Context shifts are left out, because without the patch they fail too, and sooner."""
    options = ("--without", "shift-unshare", "--quick-build", "--arch", "llama", "--avoid", "context-shift")
    limits = ("--seed", 1, "--requests", 20_000, "--findings", 5)  # a refused shift can also end in an HTTP error
    findings = support.report("fuzz-server", *options, *limits, "-o", tmp_path, status=1)["findings"]
    assert "wrong answer" in [finding["kind"] for finding in findings]
    for file in tmp_path.glob("*.json"):
        assert [word for word in ("--cache-reuse", "--kv-unified", "n_cmpl") if word not in file.read_text()] == []
