"""Several requests at once in the patched llama-server. Each answer is held to that of a lone, uncached request."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaroll.checks.server import together, vision
from llamaroll.checks.server.client import connected, drafter, text
from llamaroll.checks.server.together import SET_ASIDE, TIGHT
from llamaroll.harness.loopback import ServerError
from llamaroll.harness.server_models import WORDS

pytestmark = pytest.mark.slow
KINDS = pytest.mark.parametrize("architecture", ["qwen35", "nemotron_h", "lfm2", "kimi-linear", "deepseek4", "llama"])


def at_once(client, prompts, count=3, **options):
    """Each prompt has a client of its own, so they reach the server in any order."""
    gate = threading.Barrier(len(prompts))

    def send(prompt):
        gate.wait()
        return client.server.complete(prompt, count, n_probs=3, **options)

    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(send, prompts))
    return [client.compare(reply, prompt, count, **options) for reply, prompt in zip(replies, prompts, strict=True)]


@pytest.mark.parametrize("architecture", ["qwen35", "mamba2", "rwkv7", "nemotron_h", "lfm2", "deepseek4", "llama"])
@pytest.mark.parametrize("cache", [[], ["-np", 4, "--no-kv-unified"]], ids=["unified", "streams"])
def test_four_clients_decode_a_new_prefix_once(server_build, architecture, cache):
    with connected(server_build, "-c", 16384, *cache, architecture=architecture) as client:
        replies = at_once(client, [[*text(3000, 1), *text(20, seed)] for seed in range(2, 6)])
    assert sum(reply["timings"]["prompt_n"] for reply in replies) <= 3400


def test_more_requests_than_slots_share_a_prefix_too(server_build):
    with connected(server_build, "-np", 2, "--kv-unified") as client:
        assert together.decoded_together(client, 900) <= 900 + 2 * 8


def test_two_groups_each_decode_their_own_prefix(server_build):
    prompts = [[*text(300, 1), *text(400, 2 + i % 2), *text(20, 5 + i)] for i in range(4)]
    with connected(server_build) as client:
        assert sum(reply["timings"]["prompt_n"] for reply in client.ask_all(prompts)) == 300 + 2 * 400 + 4 * 20


@KINDS
@pytest.mark.parametrize(
    "memory", [[], ["--cache-ram", 0], ["--no-gdn-replay"]], ids=["default", "no-ram", "no-replay"]
)
def test_two_replies_that_outgrow_the_cache_both_end(server_build, architecture, memory):
    with connected(server_build, *TIGHT, *memory, architecture=architecture) as client:
        replies = at_once(client, [text(450, 1), text(450, 2)], 200, temperature=1, seed=3)
    assert [len(reply["tokens"]) for reply in replies] == [200, 200]


def test_a_state_that_is_too_large_to_keep_is_decoded_again(server_build):
    wide = {"embedding_length": 512, "attention.head_count": 8, "attention.head_count_kv": 8}
    with connected(server_build, *TIGHT, "--cache-ram", 1, architecture="llama", keys=wide) as client:
        client.ask_all([text(450, 1), text(450, 2)], 200, temperature=1, seed=3)
        assert "tokens (0.0 MiB)" in client.server.log


@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_a_reply_with_drafts_goes_on_after_it_was_set_aside(server_build, kind):
    flags = drafter(server_build) if kind == "model" else ["--spec-type", "ngram-simple"]
    with connected(server_build, *TIGHT, *flags) as client:
        prompts = [text(50, 1) * 9, text(50, 2) * 9]
        replies = client.server.complete(prompts, 200)
        alone = [client.plain.complete(prompt, 200) for prompt in prompts]
        assert [reply["tokens"] for reply in replies] == [reply["tokens"] for reply in alone]
        assert SET_ASIDE in client.server.log


def test_several_completions_of_one_prompt_take_turns_in_a_full_cache(server_build):
    with connected(server_build, "-np", 4, "--kv-unified", "-c", 512) as client:
        for reply in client.server.complete(text(200, 1), 250, n_cmpl=4, n_probs=3):
            client.compare(reply, text(200, 1), 250)
        assert SET_ASIDE in client.server.log


def test_only_a_request_that_cannot_fit_alone_fails(server_build):
    with ThreadPoolExecutor() as threads, connected(server_build, *TIGHT) as client:
        fits = threads.submit(client.ask, text(450, 1), 400)
        with pytest.raises(ServerError, match="HTTP 400"):
            client.server.complete(text(1100, 2), 5)
        assert len(fits.result()["tokens"]) == 400


@pytest.mark.quick
def test_a_picture_that_is_tried_again_keeps_its_activated_adapter(server_build):
    invocation = [WORDS.index("x"), WORDS.index("y")]
    with connected(server_build, *TIGHT, "-c", 256, images=True, lora=True, invocation=invocation) as client:
        client.ask_all([vision.prompt(f"a{vision.MARKER}bcdxyefg", vision.image(seed, 12, 12)) for seed in (1, 2)], 9)


def when_begun(server, request):
    """Waits until a slot has decoded some of a prompt."""
    while not request.done() and not any(
        slot.get("n_prompt_tokens", 0) > 100 for slot in server.http.get("/slots").json()
    ):
        pass


@pytest.mark.parametrize("slot", [0, 1])
def test_a_completion_gives_way_to_an_embedding(server_build, slot):
    flags = (*TIGHT, "-c", 4096, "--embeddings", "--pooling", "last", "-b", 2, "-ub", 2)
    with ThreadPoolExecutor() as threads, connected(server_build, *flags, architecture="llama") as client:
        server = client.server
        server.complete(text(3, 7), 1, id_slot=slot)  # The embedding then gets the other slot.
        embedding = threads.submit(server.post, "/embedding", content=text(3900, 1))
        when_begun(server, embedding)
        client.ask(text(3900, 2), 9, id_slot=slot)
        assert embedding.result() == server.post("/embedding", content=text(3900, 1))


def test_a_short_prompt_with_other_adapters_does_not_wait_for_a_long_one(server_build):
    with ThreadPoolExecutor() as threads, connected(server_build, "-b", 4, lora=True) as client:
        long = threads.submit(client.server.complete, text(3900, 1), 1)
        when_begun(client.server, long)
        client.server.complete(text(2, 2), 2, lora=[{"id": 0, "scale": 0}])
        assert not long.done()
