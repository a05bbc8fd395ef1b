import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support

from llamaroll.checks.scenario import parse
from llamaroll.models import tiny, writer


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check --arch qwen53", "Did you mean qwen35?"),
        ("check --scenario fork-pendng", "Did you mean fork-pending?"),
        ("check --scenario none.txt", "cannot read none.txt"),
        ("check --scenario compressor-blocks --arch qwen35", "none of these scenarios"),
        ("check --base 0.3.83", "unknown base"),
        ("check --model none.gguf", "does not exist"),
        ("check --gpu-layers 3", "needs a GPU build"),
        ("check --no-kv-offload", "needs offloaded layers"),
        ("bench --reuse --backend rpc", "runs llama-server as it is"),
        ("check --shard 3/2", "I/N"),
        ("check --lib .", "go together"),
        ("check --lib . --include .", "no llama.h"),
        ("check --lib . --include . --stock", "as it is"),
        ("build -D NOTHING", "NAME=VALUE"),
        ("build --backend tpu", "not one of"),
        ("prove kimi-k3-rollback", "not for base"),
        ("prove fork-rnage", "Did you mean fork-range?"),
        ("models talking-hybird", "Did you mean talking-hybrid?"),
        ("rebase", "one of"),
    ],
)
def test_misuse_gets_one_line(arguments, words, tmp_path):
    assert words in support.error(*arguments.split(), cwd=tmp_path)


def test_an_offload_that_cannot_be_had_is_an_error(patched):
    library = ("--lib", patched.lib_dir, "--include", patched.include_dirs[0])
    assert "finds no GPU" in support.error("check", *library, "--gpu-layers", 1)


@pytest.mark.parametrize(
    "command", ["check", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fuzz", "count", "bench"))]
)
def test_a_backend_without_a_device_does_not_pass_on_the_cpu(patched, command):
    library = ("--lib", patched.lib_dir, "--include", patched.include_dirs[0])
    assert "finds no GPU of the backend vulkan" in support.error(command, *library, "--backend", "vulkan")


@pytest.mark.parametrize(
    ("keep", "words"), [(0, "not a GGUF"), (10, "truncated"), (600, "cannot load"), (-100, "cannot load")]
)
def test_a_truncated_model(tmp_path, keep, words):
    path = tmp_path / "modèle un.gguf"
    tiny.write(path, "qwen35", "0.3.38")
    path.write_bytes(path.read_bytes()[:keep])
    assert words in support.error("check", "--model", path)


def test_a_foreign_model(tmp_path):
    writer.write(tmp_path / "m.gguf", "not\nyet\x1b", {}, [])
    assert "unknown model architecture" in support.error("check", "--model", tmp_path / "m.gguf")


@pytest.mark.slow
def test_shards_share_out_the_scenarios():
    shards = [support.verdicts("--arch", "deepseek4,lfm3", "--shard", f"{i}/3") for i in (1, 2, 3)]
    names = [{scenario for _, scenario in shard} for shard in shards]
    wanted = [name for name, each in parse.built_in().items() if any(map(each.applies_to, ("deepseek4", "lfm3")))]
    assert sorted(name for share in names for name in share) == sorted(wanted)


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "llamaroll", "--help"], capture_output=True, text=True
    )
    assert "check" in done.stdout
    assert not {"numpy", "cffi", "unearth"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_its_run(patched, tmp_path, stop, status):
    mark = f"MARK={tmp_path}"

    def workers():
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if (
                    b"harness.worker" in (process / "cmdline").read_bytes()
                    and mark.encode() in (process / "environ").read_bytes()
                ):
                    found.append(process)
            except OSError:
                continue
        return found

    with support.start(
        "fuzz", "--out", tmp_path, env={"MARK": str(tmp_path)}, stderr=subprocess.PIPE, text=True
    ) as run:
        while len(workers()) < 2 and run.poll() is None:
            time.sleep(0.05)
        run.send_signal(stop)
        assert "Traceback" not in run.communicate(timeout=120)[1]  # the workers hold this pipe until they end
    assert (run.returncode, workers()) == (status, [])
