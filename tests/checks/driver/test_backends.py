"""The checks on Vulkan's software driver and through RPC. Each backend needs a build of its own."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import backends
import pytest
import support

from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server, rpc, server_models
from llamaroll.source import series

pytestmark = pytest.mark.slow

OFFLOADS = {"all layers": [], "some layers": ["--gpu-layers", "2"], "no-kv-offload": ["--no-kv-offload"]}
ONE_OF_EACH_KIND = "qwen35,kimi-k3,nemotron_h,mamba,lfm2,deepseek4"
offloads = pytest.mark.parametrize("offload", OFFLOADS)
only_rpc = pytest.mark.parametrize("backend", ["rpc"], indirect=True)
only_vulkan = pytest.mark.parametrize("backend", ["vulkan"], indirect=True)


@pytest.fixture(params=["rpc", "vulkan"])
def backend(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in backends.environment(request.param).items():
        monkeypatch.setenv(name, value)
    return request.param


@offloads
def test_the_contract_holds(backend, offload):
    few = ["--arch", ONE_OF_EACH_KIND] * bool(OFFLOADS[offload])
    found = support.report("check", "--thorough", *backends.options(backend), *OFFLOADS[offload], *few)
    assert found["holds"]
    assert found["counts"]["exact"] > 200


@offloads
def test_the_fuzzer_finds_nothing(backend, offload):
    words = [*backends.options(backend), *OFFLOADS[offload], "--arch", ONE_OF_EACH_KIND]
    found = support.report("fuzz", *words, "--seed", 1, "--steps", 3000)
    assert (found["findings"], found["placement"]["backend"]) == ([], backend)
    assert found["reached"]["rewinds accepted"]


@offloads
def test_a_report_and_its_commands_say_where_the_layers_ran(backend, offload):
    words = [*backends.options(backend), *OFFLOADS[offload], "--arch", "qwen35", "--scenario", "rewind-depths"]
    found = support.report("check", *words, "--mode", "snapshots")
    [device] = found["placement"].pop("devices")
    assert ("RPC" if backend == "rpc" else "llvmpipe") in device
    layers = 2 if offload == "some layers" else -1
    assert found["placement"] == {"backend": backend, "gpu_layers": layers, "kv_offload": offload != "no-kv-offload"}
    assert sorted(shlex.split(found["results"][0]["command"])[2:]) == sorted(words)
    [model] = found["models"]
    assert 3 * model["noise"] <= model["tolerance"] < model["planted"] / 10


@pytest.mark.parametrize("name", ["rewinds-again", "stale-inputs", "conv-stays", "folds-too-far"])
def test_a_fault_in_replay_is_caught(backend, name):
    [fault] = [each for each in series.load().faults("0.3.38") if each.name == f"replay-{name}"]
    planted = ["--patch", support.ROOT / f"patches/faults/replay-{name}.patch"]
    where = ["--arch", "qwen35", "--scenario", ",".join(fault.trailer("Caught-By"))]
    assert set(support.verdicts(*backends.options(backend), *where).values()) == {"exact"}
    assert "wrong" in support.verdicts(*backends.options(backend), *planted, *where, status=1).values()


def test_the_patches_for_the_backend_are_proved(backend):
    wanted = [patch.name for patch in series.load().for_base("0.3.38") if patch.trailer("Backend") == [backend]]
    if not wanted:
        pytest.skip(f"no patch is for {backend} alone")
    found = support.report("prove", *backends.options(backend))["patches"]
    assert set(wanted) <= {proof["name"] for proof in found if proof["proved"]}


@offloads
def test_a_repro_runs_on_the_backend(backend, offload, tmp_path):
    words = [*backends.options(backend), *OFFLOADS[offload], "--arch", "qwen35"]
    (tmp_path / "plain.txt").write_text("replay off\ndecode 0:5; rewind 0 2; decode 0:1")
    support.llamaroll("repro", "plain.txt", *words)
    assert f" on {backend} (" in (tmp_path / "repro/repro.c").read_text().partition("\n")[0]


@offloads
def test_the_benchmark_runs(backend, offload):
    words = [*backends.options(backend), *OFFLOADS[offload], "--model", support.tiny_model("qwen35")]
    found = support.report("bench", *words, "--work", "round", "--seconds", 0)
    [[line]] = found["models"].values()
    assert list(line["figures"]) == ["floor", "checkpoints", "snapshots", "replay"]
    assert f" on {backend} (" in found["hardware"]
    assert ("--no-kv-offload" in found["hardware"]) == (offload == "no-kv-offload")


def test_replay_is_fused_and_has_no_split_that_snapshots_lack(backend, patched):
    # Vulkan leaves a scan to the CPU, in every mode, unless its state has a real model's size.
    mamba2 = server_models.model(patched, "nemotron_h", "real state", {"ssm.state_size": 128})
    found = support.report("count", *backends.options(backend), "--arch", "qwen35,kimi-linear", "--model", mamba2)
    assert len(found["models"]) == 3
    for ways in found["models"].values():
        assert ways["replay"]["moves"] == 2 < ways["portable"]["moves"]
        assert 1 < ways["replay"]["splits"] <= ways["snapshots"]["splits"]
        assert ways["portable"]["splits"] <= ways["snapshots"]["splits"]


@only_rpc
def test_a_round_sends_no_state_unless_the_state_is_kept_on_the_cpu(backend, patched):
    path = server_models.model(patched, "qwen35", "large state", {"ssm.state_size": 128, "ssm.inner_size": 512})

    def counts(*more):
        [ways] = support.report("count", *backends.options(backend), "--model", path, *more)["models"].values()
        return ways

    ways = counts()
    assert all(0 < each["rpc_bytes"] < each["state_bytes"] / 4 for each in ways.values())
    assert counts("--no-kv-offload")["snapshots"]["rpc_bytes"] > ways["snapshots"]["state_bytes"]


@only_vulkan
def test_a_first_token_that_shares_its_batch_is_allowed_the_rounding_of_a_batch(backend):
    scenario = support.ROOT / "tests/data/first-token-in-a-batch.txt"
    words = [*backends.options(backend), "--arch", "falcon-h1", "--scenario", scenario]
    assert set(support.verdicts(*words).values()) == {"exact"}


@only_vulkan
def test_without_a_device_nothing_passes(backend):
    words = ["check", *backends.options(backend), "--arch", "qwen35"]
    assert "finds no GPU of the backend vulkan" in support.error(*words, env={"VK_DRIVER_FILES": os.devnull})


@only_vulkan
def test_a_server_with_tensor_split_takes_checkpoints_although_replay_is_asked_for(backend):
    """Tensor split needs a device."""
    build = Choice(backend=backend, define=(backends.options(backend)[-1],)).build(TOOLS)
    options = ["--spec-type", "ngram-mod", "--gdn-replay", "-sm", "tensor", "-fa", "on"]
    with llama_server.serving(build, "-m", server_models.model(build, "qwen35", "target"), *options) as running:
        running.complete([10], 1)
        assert running.log.count("rollback: target = checkpoints") == 1


@pytest.mark.parametrize("architecture", ["qwen3next", "qwen35"])
def test_snapshots_move_with_their_cell_under_tensor_split(architecture):
    """The first and the last slot decode together, which moves the cell of the idle one between them."""
    build = Choice(backend="rpc", quick_build=True).build(("llama-server",))
    prompts = [text(30, seed) for seed in range(3)]
    wide = {"ssm.state_size": 128, "ssm.inner_size": 512}  # Narrower heads would all lie on one device.
    flags = ["-m", server_models.model(build, architecture, "target", wide), "-np", 3, "-fa", "on", "--rs-window", 3]
    flags += ["--no-gdn-replay", "--kv-unified", "--no-cache-idle-slots"]
    replies = []
    with rpc.Server(build) as one, rpc.Server(build) as other:
        for mode in ("layer", "tensor"):
            with llama_server.serving(
                build, *flags, "--rpc", f"{one.endpoint},{other.endpoint}", "-sm", mode
            ) as running:
                for slot, prompt in enumerate(prompts):
                    running.complete(prompt[:-3], 1, id_slot=slot)
                    running.complete(prompt, 1, id_slot=slot)  # Only a short batch leaves snapshots.
                both = running.complete([[*prompts[0], 5], [*prompts[2], 5]], 8)
                assert [reply["id_slot"] for reply in both] == [0, 2]
                replies.append([reply["tokens"] for reply in [*both, running.complete([*prompts[1], 5], 8)]])
                assert "rollback: target = snapshots" in running.log
    assert replies[0] == replies[1]


def descendants(pid):
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield int(child)
                yield from descendants(child)


def servers_of(run):
    """The RPC servers that a run has started, and that are serving a model."""
    for pid in descendants(run.pid):
        with suppress(OSError):
            sockets = [path for path in Path(f"/proc/{pid}/fd").iterdir() if "socket" in path.readlink().name]
            if Path(f"/proc/{pid}/exe").readlink().name == "ggml-rpc-server" and len(sockets) > 1:
                yield pid


@only_rpc
def test_a_server_that_dies_is_a_crash(backend):
    words = ["fuzz", *backends.options(backend), "--arch", "qwen35", "--seconds", 600, "--findings", 1]
    with support.start(*words, env={}, stdout=subprocess.PIPE, text=True) as run:
        while run.poll() is None:
            time.sleep(2)
            for pid in servers_of(run):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSEGV)
        assert (run.returncode, "the RPC server died of SIGSEGV" in run.stdout.read()) == (1, True)


@only_vulkan
def test_gpu_check(backend, tmp_path):
    words = [*backends.options(backend), "--arch", "qwen35", "--seconds", 20]
    support.python(support.ROOT / "scripts/gpu_check.py", *words)
    report = (tmp_path / "gpu-check/report.md").read_text()
    assert all(text in report for text in ("steps passed", "llvmpipe", "software driver", "--no-kv-offload: passed"))
