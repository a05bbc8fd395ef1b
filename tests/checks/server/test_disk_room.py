"""What the disk cache keeps and removes, and folders that are full, read-only or from the future."""

import os
import shutil
import subprocess
import time

import pytest
import support

from llamaroll.checks.server import origin, vision
from llamaroll.checks.server.client import text
from llamaroll.checks.server.disk import PROMPT
from llamaroll.checks.server.fuzz.disk import files, size
from llamaroll.harness import llama_server, server_models

pytestmark = pytest.mark.slow

NEW = text(40, 2)
STATE_OF_08B = {"block_count": 24, "full_attention_interval": 4, "attention.head_count_kv": 2}
STATE_OF_08B |= {"attention.key_length": 256, "attention.value_length": 256}
STATE_OF_08B |= {"ssm.inner_size": 2048, "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.group_count": 16}


@pytest.mark.parametrize(("shared", "length", "count"), [(0, 32, 12), (0, 150, 24), (600, 32, 12), (600, 150, 20)])
def test_short_requests_do_not_push_a_conversation_out(server_build, tmp_path, shared, length, count):
    model = server_models.model(server_build, "qwen35", "target", STATE_OF_08B)
    flags = ("-m", model, "-c", 4096, "-t", 1, "--cache-disk", tmp_path, "--cache-disk-size", 512, "--cache-ram", 0)
    with llama_server.serving(server_build, *flags, defaults=True) as server:
        said = text(2400, 1)
        for number in range(6):
            said += text(70, number)
            said += server.complete(said, 30)["tokens"]
        for number in range(count):
            server.complete(text(600, 2)[:shared] + text(length, 3 + number), 8)
        written = server.http.get("/props").json()["cache_disk"]["bytes_written"]
        server.stop()
    print(f"{written / 2**20:.0f} MiB were written")
    assert size(tmp_path) <= 512 << 20
    assert (written < 512 << 20) == (length == 32)
    with llama_server.serving(server_build, *flags, defaults=True) as server:
        assert server.complete(said + NEW, 1)["timings"]["cache_n"] >= len(said) - 100


def test_files_of_version_1_count_toward_the_limit_and_go_first(start, tmp_path):
    with start(architecture="llama") as client:
        client.ask(PROMPT)
    each, old = size(tmp_path), []
    for number, path in enumerate(files(tmp_path)):
        old.append(path.with_name(f"{path.name[:31]}{int(path.name[31] != '1')}-{number + 1}.cells"))
        old[-1].write_bytes(b"LPDC\1\0\0\0" + path.read_bytes()[8:])
    with start("--cache-disk-size", 2.6 * each / 2**20, architecture="llama") as client:
        client.ask(text(600, 2))
    assert not all(path.exists() for path in old)
    with start(architecture="llama") as client:
        assert [client.again(text(600, seed), NEW) for seed in (1, 2)] == [0, 0]


def test_files_from_the_future_do_not_stop_the_writing(start, tmp_path):
    with start(architecture="llama") as client:
        for seed in (1, 2, 3):
            client.ask(text(600, seed))
    for path in files(tmp_path):
        os.utime(path, (later := path.stat().st_mtime + 10**8, later))
    with start("--cache-disk-size", 1.1 * size(tmp_path) / 2**20, architecture="llama") as client:
        for seed in (4, 5):
            client.ask(text(600, seed))
    with start(architecture="llama") as client:
        assert [client.again(text(600, seed), NEW) for seed in (4, 5, 1)] == [0, 0, 600]


ON_A_SMALL_DISK = """
import subprocess, sys
from pathlib import Path
from llamaroll.build.result import Build
from llamaroll.checks.server.client import connected, text
from llamaroll.checks.server.fuzz.disk import files

build, folder = Build.at(Path(sys.argv[1])), Path(sys.argv[2])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", folder], check=True)

def serve(seed, complaint=""):
    with connected(build, "--cache-disk", folder) as client:
        decoded = [client.again(text(600, each), [5]) for each in (1, seed)]
        client.server.stop()
        assert complaint in client.server.log
    return decoded

serve(2)
before = files(folder)
subprocess.run(sys.argv[3], shell=True, cwd=folder)
assert serve(3, sys.argv[4]) == [0, 600]
assert files(folder) == before
"""


@pytest.mark.parametrize(
    ("harm", "complaint"), [("cat /dev/zero >other", "the disk is full"), ("mount -o remount,ro .", "it is only read")]
)
def test_a_full_or_read_only_disk_keeps_its_files_and_serves_them(server_build, tmp_path, harm, complaint):
    script = [support.COMMAND[0], "-c", ON_A_SMALL_DISK, server_build.folder, tmp_path, harm, complaint]
    subprocess.run(["unshare", "--map-root-user", "--mount", *script], check=True)


def stored(folder):
    return b"".join(path.read_bytes() for path in files(folder))


def symbols(tokens):
    return b"".join(token.to_bytes(8, "little") for token in tokens)


@pytest.mark.parametrize("architecture", ["qwen35", "llama"])
@pytest.mark.parametrize("shared", [0, 5, 300, 512])
@pytest.mark.parametrize("order", [1, -1], ids=["first", "second"])
def test_erasing_a_slot_removes_its_conversation_and_no_other(start, tmp_path, architecture, shared, order):
    system, said = text(600, 1)[:shared], {}
    with start("-np", 2, "--no-kv-unified", "--slot-save-path", tmp_path, architecture=architecture) as client:
        for slot in (0, 1)[::order]:
            said[slot] = [*system, *text(300, 2 + slot)]
            for number in range(3):  # Each turn drops the reply before it, as a template does with reasoning.
                said[slot] += text(100, 4 + 3 * slot + number)
                reply = client.ask([*said[slot], 5, 6], 20, id_slot=slot)["tokens"]
        client.server.post("/slots/0?action=erase")
    assert symbols(said[1][shared : shared + 4]) in stored(tmp_path)
    assert not any(symbols(said[0][at : at + 6]) in stored(tmp_path) for at in range(shared, len(said[0]) - 6))
    assert reply and all(int(path.stem.split("-")[1]) <= len(said[1]) + 30 for path in files(tmp_path))
    with start(architecture=architecture) as client:
        assert client.again([*said[1], 5, 6], NEW) <= 1
        assert client.again(said[0], NEW) >= 600


def test_an_idle_slot_that_has_lost_its_cells_is_erased_too(start, tmp_path):
    one, other = ([*text(20, 1), *text(400, seed)] for seed in (2, 3))
    with start("--slot-save-path", tmp_path) as client:
        client.ask(one, id_slot=0)
        client.ask(other, id_slot=1)
        client.server.post("/slots/0?action=erase")
    assert not any(symbols(one[at : at + 6]) in stored(tmp_path) for at in range(20, 400))
    with start() as client:
        assert (client.again(other, NEW), client.again(one, NEW)) == (0, 420)


def test_erasing_a_shared_beginning_keeps_the_conversations_after_it(start, tmp_path):
    with start("-np", 1, "--slot-save-path", tmp_path) as client:
        client.ask(PROMPT + text(300, 2))
        client.ask(PROMPT, 1)
        client.server.post("/slots/0?action=erase")
    with start() as client:
        assert client.again(PROMPT + text(300, 2), NEW) == 0


@pytest.mark.quick
@pytest.mark.parametrize("length", [600, 523])
def test_erasing_the_only_conversation_leaves_nothing(start, tmp_path, length):
    with start("-np", 1, "--slot-save-path", tmp_path, "--gdn-replay", "--rs-window", 16) as client:
        client.ask(PROMPT[:length] + client.ask(PROMPT[:length], 30)["tokens"] + NEW, 30)
        client.server.post("/slots/0?action=erase")
        assert not files(tmp_path)
    assert not files(tmp_path)


def test_an_image_follows_a_text_that_came_from_the_disk(server_build, tmp_path):
    model = ("-m", server_models.model(server_build, "qwen35", "target"), "--mmproj", vision.projector())
    for cached in (0, len(PROMPT) - 1):
        flags = (*model, "-np", 1, "--image-min-tokens", 1, "--cache-disk", tmp_path)
        with llama_server.serving(server_build, *flags, env=vision.ENVIRONMENT, defaults=True) as server:
            assert server.complete(PROMPT, 1)["timings"]["cache_n"] == cached
            assert server.complete(vision.prompt(f"{vision.MARKER}what?", vision.image(1, 2, 2)), 3)["tokens"]
            server.stop()


def test_a_few_rows_of_a_large_model_count_and_a_restart_does_not_read_it(server_build, tmp_path):
    large = server_models.model(server_build, "llama", "target", {"feed_forward_length": 740_000})
    model = shutil.copy(large, tmp_path / "model.gguf")
    assert model.stat().st_size > 2**30
    time.sleep(0.05)
    found = [origin.serves(server_build, tmp_path, model, "-t", 2) for _ in range(2)]
    assert len(list(tmp_path.glob("prompt-cache/identities/*"))) == 1
    origin.flip(model, "blk.0.ffn_up.weight", 300)  # Version 2 of the notes read only the first 256 of each 512 rows.
    found.append(origin.serves(server_build, tmp_path, model, "-t", 2))
    assert found == [(False, False), (True, True), (False, False)]
