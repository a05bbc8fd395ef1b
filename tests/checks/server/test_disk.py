"""llama-server's prompt cache on disk. `connected` compares each answer, bit for bit, with an uncached one."""

import os
import re
import resource
import shutil
import stat
import time

import pytest
import support

from llamaroll.checks.server import catalogue, disk, status, vision
from llamaroll.checks.server.client import connected, text
from llamaroll.checks.server.disk import PROMPT
from llamaroll.checks.server.fuzz import campaign
from llamaroll.checks.server.fuzz.disk import files, size
from llamaroll.harness import llama_server, proxy, server_models
from llamaroll.models.architectures import KEYS

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("architecture", ["qwen35", "llama"])
NEW = text(40, 2)


def counts(client):
    return client.server.http.get("/props").json()["cache_disk"]


def wait_for(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def settled(client):
    """Waits until the server has written something, and then nothing more for a while. Returns the bytes."""
    last = None
    while (now := counts(client)["bytes_written"]) != last or not now:
        last = now
        time.sleep(0.3)
    return now


def turn(client, said, new=NEW, count=30):
    return [*said, *new, *client.ask([*said, *new], count)["tokens"]]


@pytest.mark.parametrize("name", disk.CHECKS)
def test_the_proofs_hold(server_build, name):
    assert catalogue.verdict(server_build, name) == "exact"


@pytest.mark.parametrize("architecture", KEYS)
def test_every_architecture_goes_on_after_a_restart(start, architecture):
    with start(architecture=architecture) as client:
        said = turn(client, turn(client, PROMPT))
    with start("-np", 2, architecture=architecture) as client:
        assert client.again(said, NEW) == 1
        assert client.again(PROMPT + NEW, []) <= 5


@BOTH
@pytest.mark.quick
def test_a_server_that_is_killed_has_written_its_last_turn(start, architecture):
    with start(architecture=architecture) as client:
        said = turn(client, PROMPT)
        settled(client)
        client.server.kill()
        client.server.http.close()
    with start(architecture=architecture) as client:
        assert client.again(said, NEW) == 1
        assert (counts(client)["hits"], counts(client)["tokens_saved"]) == (1, len(said) - 1)
        assert status.counters(client.server)["cache_disk_tokens_saved_total"] == len(said) - 1


@BOTH
def test_a_conversation_outlives_sleep(start, architecture):
    with start("--sleep-idle-seconds", 1, "--cache-ram", 0, architecture=architecture) as client:
        said = turn(client, PROMPT)
        wait_for(lambda: client.server.http.get("/props").json()["is_sleeping"])
        assert client.again(said, NEW) == 1


def test_a_conversation_outlives_a_swap_in_router_mode(server_build, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("qwen35", "llama"):
        shutil.copy(server_models.model(server_build, name, "target"), tmp_path / "models" / f"{name}.gguf")
    flags = ("--models-dir", tmp_path / "models", "--models-max", 1, "--cache-disk", tmp_path)
    with llama_server.serving(server_build, *flags, env={"LLAMA_CACHE": str(tmp_path / "none")}) as router:
        try:
            said = PROMPT + router.complete(PROMPT, 30, model="qwen35")["tokens"]
            assert router.complete(PROMPT, 3, model="llama")["timings"]["cache_n"] == 0
            again, fresh = (router.complete(said + NEW, 9, model="qwen35", cache_prompt=on) for on in (True, False))
        finally:
            router.stop()
    assert (again["timings"]["cache_n"], again["tokens"]) == (len(said) - 1, fresh["tokens"])


@BOTH
def test_two_servers_behind_nginx_take_turns_and_read_only_what_they_lack(start, architecture):
    with start(architecture=architecture) as one, start(architecture=architecture) as other:
        with proxy.round_robin([one.server, other.server]) as both:
            said = text(2000, 1)
            for number in range(6):
                reply = both.complete(said + text(40, number), 30)
                assert number == 0 or reply["timings"]["prompt_n"] == 41
                said += text(40, number) + reply["tokens"]
                time.sleep(0.5)
        written = sum(counts(each)["bytes_written"] for each in (one, other))
        assert all(counts(each)["hits"] >= 2 for each in (one, other))
        assert sum(counts(each)["bytes_read"] for each in (one, other)) < 1.2 * written
        assert one.again(said, NEW) == 1


@BOTH
@pytest.mark.parametrize("mode", ["--gdn-replay", "--no-gdn-replay"])
def test_an_edit_after_a_restart_decodes_no_more_than_before(server_build, start, architecture, mode):
    def chat(client):
        said = PROMPT
        for number in range(4):
            said = turn(client, said, text(150, number), 80)
        return said

    before = []
    for place in (places := [1400, 1290, 1061, 845, 600, 300]):
        with connected(server_build, mode, architecture=architecture) as client:
            before.append(client.again(chat(client)[:place], NEW))
    with start(mode, architecture=architecture) as client:
        said = chat(client)
    for place, most in zip(places, before, strict=True):
        with start(mode, architecture=architecture) as client:
            assert client.again(said[:place], NEW) <= most


@BOTH
def test_a_turn_writes_its_own_cells_and_a_shared_prompt_is_stored_once(start, architecture, tmp_path):
    with start(architecture=architecture) as client:
        said = turn(client, text(3000, 1))
        first = settled(client)
        old = set(files(tmp_path))
        turn(client, said, text(170, 5))
        assert settled(client) - first < first / 4
        new = set(files(tmp_path)) - old
        assert sum(path.suffix == ".state" for path in new) <= 2
        assert min(int(path.stem.split("-")[1]) for path in new if path.suffix == ".cells") == len(said)
    with start(architecture=architecture) as client:
        turn(client, said[:2900], text(100, 7))
        assert settled(client) < first / 4
    with start(architecture=architecture) as client:
        assert client.again(said[:2900], text(100, 8)) == 0


@pytest.mark.quick
def test_a_request_without_cache_prompt_neither_reads_nor_writes(start, tmp_path):
    with start() as client:
        client.ask(PROMPT, cache_prompt=False)
    assert not files(tmp_path)
    with start() as client:
        client.ask(PROMPT)
    with start() as client:
        assert client.again(PROMPT, NEW, cache_prompt=False) == len(PROMPT)
        assert counts(client)["bytes_read"] == 0


def test_adapters_and_their_scales_are_part_of_the_key(start):
    with start(lora=True) as client:
        client.ask(PROMPT, lora=[{"id": 0, "scale": 0.5}])
    for scale, decoded in ((-1, len(PROMPT)), (1, len(PROMPT)), (0, len(PROMPT)), (0.5, 0)):
        with start(lora=True) as client:
            assert client.again(PROMPT, NEW, lora=[{"id": 0, "scale": scale}]) == decoded


def test_a_corrected_window_is_part_of_the_key(start):
    """The two models have the same tensors, and a short text gives them the same logits."""
    for window in (200, 100):
        with start(architecture="gemma3", keys={"attention.sliding_window": window}) as client:
            assert client.again(PROMPT, []) == len(PROMPT)


def test_an_idle_slot_makes_room_for_what_the_disk_has(start):
    with start(architecture="llama") as client:
        client.ask(text(2500, 1))
    with start(architecture="llama") as client:
        client.ask(text(2500, 2))
        assert client.again(text(2500, 1), NEW) == 0


def test_an_image_is_part_of_the_key(server_build, tmp_path):
    model = ("-m", server_models.model(server_build, "qwen35", "target"), "--mmproj", vision.projector())
    flags = (*model, "--image-min-tokens", 1, "--cache-disk", tmp_path)
    decoded = []
    for seed, end in ((1, ""), (2, ""), (1, "and-then?")):
        prompt = vision.prompt(f"{'x' * 250}{vision.MARKER}what-do-you-see-here?{end}", vision.image(seed, 7, 3))
        with llama_server.serving(server_build, *flags, env=vision.ENVIRONMENT, defaults=True) as server:
            got, fresh = (server.complete(prompt, 3, n_probs=3, cache_prompt=on) for on in (True, False))
            assert got["completion_probabilities"] == fresh["completion_probabilities"]
            decoded.append(got["timings"]["prompt_n"])
            server.stop()
    assert decoded[1] > 21 + len("what-do-you-see-here?") - 1
    assert decoded[2] == len("and-then?")


@pytest.mark.parametrize("drafts", ["draft-mtp", "draft-simple"])
def test_a_drafter_goes_on_too(server_build, start, drafts):
    keys = server_models.MTP if drafts == "draft-mtp" else None
    model = () if keys else ("-md", server_models.model(server_build, "qwen35", "target"))
    flags = ("--spec-type", drafts, "--spec-draft-p-min", 0, *model)
    with start(*flags, keys=keys) as client:
        said = turn(client, PROMPT)
    with start(*flags, keys=keys) as client:
        timings = client.ask(said + NEW, 30)["timings"]
        assert timings["prompt_n"] <= len(NEW) + 1
        assert timings["draft_n"] > 0 and (keys or timings["draft_n_accepted"] == timings["draft_n"])
        assert "decoding its" not in client.server.log
    with start(keys=keys) as client:
        assert client.again(said, NEW) <= 1


@BOTH
@pytest.mark.parametrize("harm", ["flip", "cut", "swap", "pipe"])
@pytest.mark.quick(architecture="qwen35", harm="flip")
def test_a_bad_file_is_a_miss_and_is_written_again(start, architecture, harm, tmp_path):
    with start(architecture=architecture) as client:
        said = turn(client, PROMPT)
    [path], [other] = (list(tmp_path.glob(f"*/*/*-{n}.cells")) for n in (257, 1))
    data = path.read_bytes()
    path.unlink()
    if harm == "pipe":
        os.mkfifo(path)
    else:
        path.write_bytes(
            {"flip": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-9], "swap": other.read_bytes()}[harm]
        )
    with start(architecture=architecture) as client:
        assert client.again(said, NEW) > 256
        assert harm == "pipe" or re.search(f"disk cache: dropping .*{path.name}", client.server.log)
    with start(architecture=architecture) as client:
        assert client.again(said, NEW) <= 1


def test_the_limit_drops_the_least_recently_used_and_nothing_else(start, tmp_path):
    with start(architecture="llama") as client:
        client.ask(PROMPT)
    each = size(tmp_path)
    shard = files(tmp_path)[0].parent
    others = [tmp_path / "notes.txt", shard / "mine.cells", shard.parent / files(tmp_path)[0].name]
    for path in others:
        path.write_bytes(b"mine")
        os.utime(path, (0, 0))
    limit = ("--cache-disk-size", 3.6 * each / 2**20)
    for seed in (2, 3, 1, 4, 5):
        with start(*limit, architecture="llama") as client:
            client.ask(text(600, seed))
        assert size(tmp_path) <= 3.6 * each
    with start(architecture="llama") as client:
        assert [client.again(text(600, seed), NEW) for seed in (1, 4, 5, 2)] == [0, 0, 0, 600]
    assert all(path.read_bytes() == b"mine" for path in others)


def test_a_prompt_beyond_the_limit_keeps_its_start(start):
    for _ in range(2):
        with start("--cache-disk-size", 0.5, architecture="llama") as client:
            decoded = client.again(text(3000, 1), NEW)
    assert 0 < decoded < 3000


@pytest.mark.quick
def test_only_the_owner_can_read_the_files(start, tmp_path):
    before = os.umask(0)
    try:
        with start() as client:
            client.ask(PROMPT)
    finally:
        os.umask(before)
    assert files(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize("fault", ["full", "hang", "rlimit"])
def test_a_bad_disk_fails_no_request(server_build, start, fault, tmp_path):
    with start() as client:
        said = turn(client, PROMPT)
    with start(env=llama_server.bad_disk(server_build, tmp_path)) as client:
        (tmp_path / fault).touch()
        if fault == "rlimit":
            client.server.limit(resource.RLIMIT_FSIZE, 32 << 10)
        for seed in range(3):
            said = turn(client, said, text(300, seed))
        complaint = "too slow" if fault == "hang" else "cannot write"
        wait_for(lambda: complaint in client.server.log)
    assert not list(tmp_path.glob("*/*/*.partial"))
    with start() as client:
        assert client.again(said, NEW) > 256


@pytest.mark.parametrize(("flag", "words"), [(("--cache-disk-size", "10G"), "without a unit"), ((), "cannot be used")])
def test_bad_options_are_refused_at_the_start(server_build, tmp_path, flag, words):
    (tmp_path / "file").touch()
    model = server_models.model(server_build, "llama", "target")
    command = ["run", "--quick-build", "--", "llama-server", "-m", model, "--cache-disk", tmp_path / "file", *flag]
    assert words in support.llamaroll(*command, "--port", 0, status=1).stderr


def test_the_fuzzer_finds_nothing_among_kills_and_damage(server_build):
    found = campaign.fuzz(server_build, seed=1, requests=1000, use=["disk"], jobs=2)
    assert not found.findings
    assert min(found.reached[name] for name in ("cache_disk_hits_total", "cache_disk_errors_total")) > 0
    assert found.reached["disk cache events: kill"] > 10


def test_figures_for_a_large_state(server_build, stock_server_build, talking, tmp_path):
    """Prints the time to the first token after a restart, and that of generation with the disk over that without."""
    model, tokens = ("-m", talking("talking-large", quantized=True), "-c", 8192, "-t", 2), text(4000, 1)

    def first_token(build, *flags):
        with llama_server.serving(build, *model, *flags, defaults=True) as server:
            started = time.monotonic()
            reply = server.complete(tokens, 1)
            seconds = time.monotonic() - started
            server.stop()
        return seconds, reply["timings"]["prompt_n"]

    stock, (_, cold) = first_token(stock_server_build), first_token(server_build, "--cache-disk", tmp_path)
    ours = sorted(first_token(server_build, "--cache-disk", tmp_path) for _ in range(3))[1]
    print(f"first token: {stock[0]:.2f} s on stock, and {ours[0]:.3f} s from the disk")
    assert (cold, stock[1], ours[1]) == (4000, 4000, 1)
    with (
        llama_server.serving(server_build, *model, "--cache-disk", tmp_path, defaults=True) as on,
        llama_server.serving(server_build, *model, defaults=True) as off,
    ):
        said, times = tokens[:500], {on: [], off: []}
        for number in range(10):
            said += text(100, number)
            for server in (on, off)[:: 1 - number % 2 * 2]:
                reply = server.complete(said, 128)
                times[server].append(reply["timings"]["predicted_ms"])
                time.sleep(0.3)
            said += reply["tokens"]
    print(f"generation: {sum(times[on]) / sum(times[off]):.3f}")
