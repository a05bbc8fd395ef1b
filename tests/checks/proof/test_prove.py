import shutil
from dataclasses import replace

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.options import Options
from llamaroll.checks.proof.prover import backend_of, prove
from llamaroll.source import series

FORK_FIXES = ("recurrent-fork-pending", "dsv4-fork-pending")


def broken(proof):
    return {name for name, verdict in proof["architectures"].items() if verdict != "exact"}


@pytest.mark.slow
def test_each_fork_fix_is_needed_by_its_own_models():
    recurrent, dsv4 = support.report("prove", *FORK_FIXES)["patches"]
    assert recurrent["proved"]
    assert dsv4["proved"]
    assert broken(dsv4) == {"deepseek4", "deepseek41"}
    assert broken(recurrent) >= {"qwen35", "nemotron_h", "kimi-k3"}
    assert not broken(recurrent) & {"deepseek4", "deepseek41", "llama"}
    assert max(map(len, support.llamaroll("prove", *FORK_FIXES).stdout.splitlines())) <= 100


@pytest.fixture
def home(tmp_path):
    """Our series, to which a test adds a patch."""
    folder = shutil.copytree(support.ROOT / "patches", tmp_path / "patches")

    def add(name, trailers, diff):
        head = f"Subject: {name}\n\nUpstream-Status: Pending\nBases: 0.3.38\n{trailers}\nProved-On: qwen35\n---\n"
        (folder / f"{name}.patch").write_text(head + diff)
        if "/" not in name:
            (folder / "series").write_text((folder / "series").read_text() + name + "\n")
        return {"LLAMAROLL_HOME": str(tmp_path)}

    return add


HARMLESS = "--- /dev/null\n+++ b/NOTE\n@@ -0,0 +1 @@\n+nothing\n"


@pytest.mark.slow
@pytest.mark.parametrize("trailers", ["Proved-By: isolation", "Lowers: state-copies", "Enables: fork-range", "Needs:"])
def test_a_patch_that_proves_nothing_fails(home, trailers):
    [proof] = support.report("prove", "idle", env=home("idle", trailers, HARMLESS), status=1)["patches"]
    assert not proof["proved"]


def test_a_patch_for_another_backend_is_neither_proved_nor_a_failure(home):
    home("helper", "Enables: idle", HARMLESS.replace("NOTE", "OTHER"))
    env = home("idle", "Lowers: replay-copies\nBackend: vulkan\nNeeds: helper", HARMLESS)
    found = support.report("prove", "helper", "idle", env=env)["patches"]
    assert [(proof["proved"], proof["needs_backend"]) for proof in found] == [(False, "vulkan")] * 2
    assert support.llamaroll("prove", "idle", env=env).stdout == "idle: not proved here: needs --backend vulkan\n"
    home("typo", "Backend: vulcan", HARMLESS.replace("NOTE", "THIRD"))
    assert "Did you mean vulkan?" in support.error("prove", "typo", env=env)


def test_a_proof_on_a_backend_offloads_its_layers(patched, monkeypatch, tmp_path):
    """The CPU's library stands in for the backend's, so the proof must stop for want of a device."""
    monkeypatch.setattr("llamaroll.checks.proof.cache.folder", lambda: tmp_path)
    with pytest.raises(LlamarollError, match="finds no GPU of the backend vulkan"):
        prove(["replay-cpu"], None, lambda *_: replace(patched, backend="vulkan"), Options("vulkan"))


@pytest.mark.slow
def test_a_fault_that_is_not_caught_fails(home):
    [fault] = support.report("prove", "idle", env=home("faults/idle", "Caught-By: isolation", HARMLESS), status=1)[
        "faults"
    ]
    assert not fault["caught"]


FEWER_COPIES = (
    "--- a/src/models/delta-net-base.cpp\n+++ b/src/models/delta-net-base.cpp\n@@ -153,3 +153,3 @@\n \n"
    "-    ggml_build_forward_expand(gf, ggml_cpy(ctx0, src, dst));\n+    GGML_UNUSED(src); GGML_UNUSED(dst);\n \n"
)


@pytest.mark.slow
def test_a_speed_patch_is_proved_by_its_count(home):
    [proof] = support.report("prove", "fewer", env=home("fewer", "Lowers: state-copies", FEWER_COPIES))["patches"]
    assert (proof["proved"], proof["architectures"]) == (True, {"qwen35": "more"})


@pytest.mark.slow
@pytest.mark.parametrize("base", ["0.3.38", "0.3.35"])
def test_every_patch_is_proved_and_every_fault_caught(base):
    found = support.report("prove", "--base", base, "--quick-build")
    ours = series.load()
    assert [p["name"] for p in found["patches"]] == [p.name for p in ours.for_base(base)]
    # tests/checks/driver/test_backends.py proves the patches for Vulkan and RPC. Those for CUDA need a GPU.
    elsewhere = {p.name: backend for p in ours.for_base(base) if (backend := backend_of(p, ours.patches))}
    assert {p["name"]: p["needs_backend"] for p in found["patches"] if not p["proved"]} == elsewhere
    assert [f["caught"] for f in found["faults"]] == [not backend_of(f, {}) for f in ours.faults(base)]


@pytest.mark.slow
def test_upstream_is_said_only_where_the_scenarios_pass():
    status = {
        patch["name"]: list(patch["bases"].values()) for patch in support.report("patches", "--verify")["patches"]
    }
    assert status["recurrent-fork-pending"] == ["applied", "applied"]
    assert status["kimi-k3-rollback"] == ["upstream", "applied"]
    assert status["nemotron-h-rollback"] == ["upstream", "upstream"]
    assert status["kimi-linear-rollback"] == status["zaya1-rollback"] == ["applied", "not for this base"]
