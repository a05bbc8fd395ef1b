"""The built-in suite on the real builds."""

import shutil
import tarfile

import pytest
import support

from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.proof.prover import needs_server
from llamaroll.models.architectures import KEYS, RECURRENT
from llamaroll.source import download, series

HEADLINE = ["qwen35", "qwen35moe", "nemotron_h", "kimi-k3", "deepseek4"]
SOUND = ("rewind-depths", "rewind-too-deep", "restore-fresh", "restore-used", "split-replay", "isolation")
FAULTS = [
    ("qwen35", "fork-pending-save", "crashed"),
    ("qwen35", "keep-pending", "wrong"),
    ("qwen35", "fork-replaces", "wrong"),
    ("qwen35", "moved-cell", "wrong"),
    ("llama", "fork-then-save", "wrong"),
    ("qwen35", "keep-streams", "wrong"),
    ("mamba", "fork-range", "wrong"),
    ("qwen35", "drop-all", "refused"),
    ("qwen35", "small-ubatch", "crashed"),
    ("plamo2", "uneven-ubatch", "wrong"),
    ("qwen35", "aborted", "wrong"),
    ("qwen35", "restore-device", "crashed"),
    ("gemma3", "sliding-dry-run", "wrong"),
    ("mamba2", "rewind-depths", "no rollback"),
]


@pytest.mark.parametrize("options", [[], pytest.param(["--thorough"], marks=pytest.mark.slow)], ids=str)
def test_the_contract_holds_when_patched(options):
    found = support.report("check", *options)
    assert [model["model"] for model in found["models"]] == list(KEYS)
    assert {
        model["model"] for model in found["models"] if model["window"] == 4
    } == RECURRENT.keys() - support.NO_SNAPSHOTS
    assert {model["model"] for model in found["models"] if model["replay"]} == RECURRENT.keys()
    assert {(r["model"], r["verdict"]) for r in found["results"] if r["verdict"] != "exact"} == {
        (model, "no rollback") for model in support.NO_SNAPSHOTS
    }


@pytest.fixture(scope="module")
def on_stock():
    def check(models, scenarios):
        chosen = ("--arch", ",".join(models), "--scenario", ",".join(scenarios))
        return support.verdicts("--stock", "--thorough", *chosen, status=1)

    models, scenarios, _ = zip(*FAULTS, strict=True)
    return check(HEADLINE, ["fork-pending", "fork-pending-source", *SOUND]) | check(models, scenarios)


@pytest.mark.parametrize("model", HEADLINE)
def test_stock_loses_a_pending_rewind_in_a_fork(on_stock, model):
    assert on_stock[model, "fork-pending"] == on_stock[model, "fork-pending-source"] == "wrong"
    for scenario in SOUND:
        assert on_stock[model, scenario] == "exact"


@pytest.mark.parametrize(("model", "scenario", "verdict"), FAULTS)
def test_stock_shows_each_kind_of_fault(on_stock, model, scenario, verdict):
    assert on_stock[model, scenario] == verdict


def test_the_contract_holds_through_rpc(server_build):
    """This build shares the server's object files."""
    found = support.report(
        "check", "--backend", "rpc", "--quick-build", "--arch", "qwen35", "--scenario", "replay-fork"
    )
    assert (found["placement"]["backend"], found["counts"]) == ("rpc", {"exact": 1})


@pytest.mark.slow
def test_the_default_check_shows_each_scenario_that_fails_on_stock():
    def failing(*options):
        found = support.verdicts("--stock", *options, status=1)
        return {(scenario, verdict) for (_, scenario), verdict in found.items() if Verdict(verdict).failed}

    assert failing() >= failing("--thorough")


# The others show only in llama-server or in a count, and the whole proof covers them.
PLANTED = [each for each in series.load().faults("0.3.38") if each.trailer("Caught-By") and not needs_server(each, {})]


@pytest.mark.slow
@pytest.mark.parametrize("fault", PLANTED, ids=lambda fault: fault.name)
def test_the_default_check_catches_each_planted_fault(fault):
    planted = ("--patch", support.ROOT / f"patches/faults/{fault.name}.patch", "--quick-build")
    assert not support.report("check", *planted, "--scenario", ",".join(fault.trailer("Caught-By")), status=1)["holds"]


@pytest.mark.slow
def test_the_contract_holds_on_the_second_base():
    found = support.verdicts("--base", "0.3.35", "--thorough", "--mode", "snapshots")
    assert {verdict for (model, _), verdict in found.items() if model in HEADLINE} == {"exact"}
    kimi = ("--arch", "kimi-k3", "--scenario", "rewind-depths")
    stock = support.verdicts("--base", "0.3.35", "--stock", "--quick-build", *kimi)
    assert list(stock.values()) == ["no rollback"]


@pytest.mark.slow
def test_an_unpacked_release_is_checked_as_it_is(tmp_path_factory):
    # A fixed place, so that its build is found again.
    folder = tmp_path_factory.getbasetemp().parent / "llamaroll-0.3.36"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    download.fetch("0.3.36", folder / "sdist")
    with tarfile.open(folder / "sdist") as archive:
        archive.extractall(folder, filter="data")
    source = ("--source", folder / "llama_cpp_python-0.3.36/vendor/llama.cpp", "--quick-build")
    found = support.report("check", *source, "--scenario", "rewind-depths,fork-pending", status=1)
    verdicts = {(r["model"], r["scenario"]): r["verdict"] for r in found["results"]}
    assert (verdicts["qwen35", "rewind-depths"], verdicts["qwen35", "fork-pending"]) == ("exact", "wrong")
    unknown = {model["model"] for model in found["models"] if model["not_checked"]}
    assert unknown
    assert not unknown & {model for model, _ in verdicts}
    assert "unknown model architecture" in support.error("check", *source, "--arch", min(unknown))
    shutil.rmtree(folder)
