"""Prompt reuse in the patched llama-server, and the checks that prove its patches."""

import itertools
import os
import random
import subprocess

import pytest
import support

from llamaroll.build.options import compiler
from llamaroll.checks.server import catalogue, reuse, status
from llamaroll.checks.server.client import connected, text
from llamaroll.checks.server.reuse import END_OF_TURN
from llamaroll.harness.loopback import ServerError

MODES = pytest.mark.parametrize("mode", [["--no-gdn-replay"], ["--gdn-replay"]], ids=["checkpoints", "replay"])


@pytest.mark.parametrize("name", catalogue.CHECKS)
def test_the_patched_server_passes_each_check(server_build, name):
    assert catalogue.CHECKS[name](server_build)


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("architecture", ["qwen35", "mamba2", "nemotron_h", "lfm2", "lfm3", "rwkv7", "deepseek4"])
@pytest.mark.quick(architecture="qwen35")
def test_a_document_is_decoded_again_at_most_once(server_build, architecture, mode):
    with connected(server_build, *mode, architecture=architecture) as client:
        first, *later = reuse.questions(client)
        assert (first <= 256, later) == (True, [0, 0])


@MODES
def test_a_junction_that_moves_back_a_little_is_still_served(server_build, mode):
    """A clock in a system prompt changes its seconds first, and its minutes later."""
    system = text(1000, 1)
    with connected(server_build, *mode) as client:
        client.ask([*system, *text(500, 2)])
        again = [client.again(system[:length], text(500, 3 + i)) for i, length in enumerate((1000, 997, 1000, 993))]
    assert max(again[1:]) <= reuse.FEW


def test_a_checkpoint_keeps_its_reach(server_build):
    """The checkpoint at the end of the prompt serves the window before it, long after the live state has moved on."""
    prompt = text(100, 1)
    with connected(server_build, "--gdn-replay") as client:
        client.ask(prompt, 40)
        assert client.again(prompt[:-8], [5]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("cut", [1, 2, 9])
@pytest.mark.quick(cut=9)
def test_cutting_a_reply_within_the_window_decodes_nothing(server_build, cut):
    """The last token of a reply is never decoded, so a window of 8 allows a cut of 9."""
    with connected(server_build, "--gdn-replay") as client:
        assert reuse.cut_reply(client, cut) == 0


def test_a_chain_of_one_token_replies_takes_checkpoints(server_build):
    """Stock has one at the start of each request."""
    prompt = text(400, 1)
    with connected(server_build) as client:
        for length in range(300, 400, 2):
            client.server.complete(prompt[:length], 1)
        assert client.again(prompt[:370], [5]) == 0


def test_turns_are_found_without_a_templates_delimiters(server_build):
    system, history = [*text(330, 1), END_OF_TURN], [*text(400, 2), END_OF_TURN]
    with connected(server_build, architecture="lfm2") as client:
        client.ask([*system, *history, *text(200, 3), END_OF_TURN, *text(3, 4)])
        assert client.again([*system, *history], text(30, 5)) == 0
        assert client.again(system, text(30, 6)) == 0


@MODES
def test_a_restored_slot_is_as_useful_as_it_was(server_build, tmp_path, mode):
    """The second server has only the file. Its limit then forces thinning, which must spare the junction."""
    flags = ("-np", 1, "--cache-ram", 0, "--ctx-checkpoints", 8, "--slot-save-path", tmp_path, *mode)
    document = text(1000, 1)
    with connected(server_build, *flags) as client:
        client.ask([*document, *text(300, 2)])
        prompt = [*document, *text(300, 3)]
        prompt += client.ask(prompt, 20)["tokens"]
        client.server.post("/slots/0?action=save", filename="slot")
    with connected(server_build, *flags) as client:
        client.server.post("/slots/0?action=restore", filename="slot")
        assert client.again(prompt[: -5 if "--gdn-replay" in mode else -1], text(1500, 4)) == 0
        assert client.again(document, text(10, 5)) <= reuse.FEW


@pytest.mark.parametrize("lost", [0, 2000], ids=["whole", "truncated"])
def test_a_slot_is_not_restored_without_its_adapter(server_build, tmp_path, lost):
    with connected(server_build, "-np", 1, "--slot-save-path", tmp_path, lora=True) as client:
        client.ask(text(30, 1))
        client.server.post("/slots/0?action=save", filename="slot")
    os.truncate(tmp_path / "slot", (tmp_path / "slot").stat().st_size - lost)
    with connected(server_build, "-np", 1, "--slot-save-path", tmp_path) as client:
        with pytest.raises(ServerError, match="LoRA adapter that is not loaded"):
            client.server.post("/slots/0?action=restore", filename="slot")
        assert client.again(text(30, 1), [5]) == 30


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
@pytest.mark.parametrize("architecture", ["qwen35", "mamba2", "lfm3", "deepseek4", "qwen4exp"])
@pytest.mark.quick(architecture="qwen35", mode=["--gdn-replay"])
def test_a_prefix_is_borrowed_from_a_busy_slot(server_build, architecture, cache, mode):
    with connected(server_build, "-np", 2, "--cache-ram", 0, cache, *mode, architecture=architecture) as client:
        assert reuse.borrow(client) <= reuse.FEW


@pytest.mark.slow
@MODES
def test_checkpoints_stay_within_their_limit_over_500_requests(server_build, mode):
    generator, prompts, sizes = random.Random(1), [text(200, seed) for seed in range(6)], []
    limits = ("--cache-ram", 1, "--checkpoint-ram", 1, "--checkpoint-interval", 16)
    with connected(server_build, *limits, "--no-cache-idle-slots", *mode) as client:
        for number in range(500):
            which = generator.randrange(len(prompts))
            kept = prompts[which][: generator.randint(1, 600)]
            prompts[which] = [*kept, *text(generator.randint(1, 200), number)]
            client.ask(prompts[which])
            sizes.append(client.server.http.get("/props").json()["rollback"]["checkpoint_bytes"])
    assert 0.9 * 2**20 < max(sizes) <= 2**20


@pytest.mark.slow
def test_a_junction_outlives_long_conversations(server_build):
    """Short requests first add several pins before the document's end, and each turn then adds more after it."""
    system, document, again = text(100, 1), text(1500, 2), []
    with connected(server_build, "-np", 1, "--cache-ram", 0) as client:
        for number in range(4):
            client.ask([*system, *document[: 12 * number], *text(9, 3 + number)])
        for chat in range(4):
            prompt = [*system, *document, *text(30, 10 + chat)]
            again.append(client.again(prompt[:-30], prompt[-30:]))
            for turn in range(10):
                prompt += text(150, 100 * chat + turn + 20)
                client.ask(prompt)
    assert max(again[2:]) <= reuse.FEW


def test_simultaneous_requests_see_their_junction(server_build):
    document = text(1500, 1)
    with connected(server_build, "-c", 8192, "-b", 512) as client:
        client.server.post("/completion", prompt=[[*document, *text(200, seed)] for seed in (2, 3)], n_predict=2)
        assert client.again(document, text(200, 4)) <= reuse.FEW


@pytest.mark.parametrize("architecture", ["granitehybrid", "mamba2", "lfm3"])
def test_a_context_shift_keeps_the_checkpoints_before_it(server_build, architecture):
    system = [*text(100, 1), END_OF_TURN]
    flags = ("-np", 1, "-c", 256, "--context-shift", "--swa-full")
    with connected(server_build, *flags, architecture=architecture) as client:
        assert client.server.complete([*system, *text(100, 2), END_OF_TURN], 100, n_keep=len(system))["truncated"]
        assert client.again(system, text(20, 3)) == 0


def test_the_byte_limit_leaves_an_attention_model_alone(server_build):
    prompt = text(900, 1)
    with connected(server_build, "-ub", 64, "--cache-ram", 1, architecture="gemma3") as client:
        client.server.complete(prompt, 600)
        assert client.again(prompt, []) == 5
        assert client.server.http.get("/props").json()["rollback"]["checkpoint_bytes_limit"] is None


def test_an_attention_model_counts_its_rewinds_too(server_build):
    with connected(server_build, "--metrics", architecture="llama") as client:
        assert reuse.questions(client) == [0, 0, 0]
        found = status.counters(client.server)
        assert (found['rewinds_total{kind="window"}'], found["tokens_decoded_again_total"]) == (3, 0)
        assert client.server.http.get("/props").json()["rollback"]["mode"] == "attention"


@pytest.mark.slow
def test_a_full_prompt_cache_thins_its_entries_before_it_evicts_one(server_build):
    """Five conversations fit in the cache with four checkpoints each, but only two would with all of theirs."""
    prompts = [text(500, seed) for seed in range(5)]
    with connected(server_build, "-np", 1, "--cache-ram", 3, "--checkpoint-interval", 16) as client:
        for prompt in prompts:
            client.ask(prompt, 1)
        assert [client.again(prompt, [5]) for prompt in prompts] == [0] * 5


THINNING = r"""
#include "server-checkpoint-policy.h"
#include <cstdio>

int main() {
    std::vector<int32_t> kept;
    for (int32_t n = 64; n <= 100000; n += 64) {
        kept.push_back(n);
        kept = server_checkpoint_thin(kept, {3008}, {kept.begin(), kept.end()}, n + 64, 32, 0);
    }
    for (int32_t n : kept) printf("%d ", n);
}
"""


CROWDED = r"""
#include "server-checkpoint-policy.h"
#include <cstdio>
int main() {
    const std::vector<int32_t> all = {4608, 18296, 18304, 18840};
    for (int32_t n : server_checkpoint_thin(all, {18296, 18304, 18840}, {4608, 18296, 18304}, 18840, 3, 0)) {
        printf("%d ", n);
    }
}
"""


def printed_by(program, folder):
    """Runs a program on the policy alone."""
    policy = support.ROOT / "patches/reuse/files/tools/server/server-checkpoint-policy.cpp"
    (folder / "main.cpp").write_text(program)
    subprocess.run([*compiler("CXX"), "-std=c++17", f"-I{policy.parent}", policy, "main.cpp"], cwd=folder, check=True)
    return [*map(int, subprocess.check_output(["./a.out"], cwd=folder).split())]


@pytest.mark.slow
def test_a_rung_that_saves_thousands_of_tokens_outlasts_a_junction_that_saves_eight(tmp_path):
    assert printed_by(CROWDED, tmp_path) == [4608, 18296, 18840]


@pytest.mark.slow
def test_a_long_reply_keeps_its_checkpoints_spread_and_closer_near_its_end(tmp_path):
    """A reply of 100,000 tokens keeps 32 checkpoints, one of which is pinned."""
    kept = [0, *printed_by(THINNING, tmp_path)]
    assert (len(kept), 3008 in kept, kept[-1]) == (33, True, 99968)
    gaps = [after - before for before, after in itertools.pairwise(kept)]
    assert max(gaps) <= 2 * kept[-1] / 32
    assert max(gaps[-3:]) <= kept[-1] / 32 / 2
