"""The server fuzzer itself: it must tell wrong answers from rounding, and its failures must run again."""

import copy
import json
import math
import random
from dataclasses import replace

import pytest
import support

from llamaroll.checks.server import probabilities, vision
from llamaroll.checks.server.fuzz import campaign, draw, episode, images, oracle, shifts, walk
from llamaroll.checks.server.fuzz.damage import Damage, damaged
from llamaroll.checks.server.fuzz.episode import COMPLETION, Episode, Request, Settings
from llamaroll.checks.server.fuzz.oracle import Failure, Reply
from llamaroll.checks.server.fuzz.shrink import shrink
from llamaroll.checks.server.sampling import SAMPLERS
from llamaroll.harness import llama_server, server_models

BODY = {"prompt": [9], "n_predict": 2, "temperature": 0, "n_probs": 2, "ignore_eos": True, "return_tokens": True}
SETTINGS = Settings("lfm2")
RESTORE = "/slots/0?action=restore"
TIE = {2: -9.0, 10: -1.0, 11: -1.00001, 12: -3.0}
AFTER = {9: TIE, 10: {2: -9.0, 20: -0.5, 21: -2.0}, 11: {2: -9.0, 30: -0.7, 31: -1.5}}
"""A toy model's log-probabilities, by the last token. Its first choice is nearly a tie."""


def reply(*positions, listed=2):
    """Each position is the chosen token, and the log-probabilities of all tokens."""
    entries = []
    for token, scores in positions:
        likeliest = [{"id": each, "logprob": scores[each]} for each in sorted(scores, key=scores.get, reverse=True)]
        entries.append({"id": token, "logprob": scores[token], "top_logprobs": likeliest[:listed]})
    return Reply([token for token, _ in positions], entries, {"cache_n": 0})


def plain(body):
    token, positions = body["prompt"][-1], []
    for _ in range(body["n_predict"]):
        scores = AFTER[token]
        positions.append((token := max(scores, key=scores.get), scores))
    return reply(*positions, listed=body["n_probs"])


def test_after_a_near_tie_the_comparison_follows_the_token_that_was_chosen():
    swapped = (11, TIE | {11: -0.99999})
    assert oracle.judge(BODY, reply(swapped, (30, AFTER[11])), SETTINGS, plain) == pytest.approx(2e-5)
    with pytest.raises(Failure, match="wrong answer: token 1"):
        oracle.judge(BODY, reply(swapped, (20, AFTER[10])), SETTINGS, plain)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (reply((10, TIE), (20, AFTER[10] | {21: -2.001})), "off by 0.001"),
        (reply((10, TIE), (20, {20: -0.5, 22: -1.9})), "off by 0.1"),
        (reply((10, TIE), (21, AFTER[10])), "is 21, where the plain server has 20"),
        (reply((10, TIE), (20, AFTER[10]), listed=0), "lists 0 alternatives"),
        (reply((10, TIE)), "1 tokens, not 2"),
        (Reply([10, 20], [], {"cache_n": 0}), "cover 0 of"),
    ],
)
def test_a_wrong_reply_is_a_failure(found, words):
    with pytest.raises(Failure, match=words):
        oracle.judge(BODY, found, SETTINGS, plain)


@pytest.mark.parametrize("places", [[0], [1], [0, 1]])
def test_a_value_that_is_not_a_number_is_never_close(places):
    [right] = reply((10, TIE)).probabilities
    wrong = copy.deepcopy(right)
    for place in places:
        wrong["top_logprobs"][place]["logprob"] = None
    assert probabilities.distance(wrong, right) == math.inf


def test_a_reply_must_end_at_its_stop_string():
    with pytest.raises(Failure, match="2 tokens, not 1"):
        oracle.judge(BODY | {"stop": [server_models.WORDS[10]]}, reply((10, TIE), (20, AFTER[10])), SETTINGS, plain)


@pytest.mark.parametrize(
    ("flags", "room"),
    [
        ({"-c": 4, "-np": 2, "--no-kv-unified": True}, 1),
        ({"-c": 3, "-np": 3, "--kv-unified": True}, 2),
        ({"-c": 9, "-np": 1, "--kv-unified": True, "--kv-unified-per-slot": 2}, 1),
    ],
)
def test_a_reply_must_end_where_the_context_does(flags, room):
    body, settings = BODY | {"n_predict": 9}, Settings("lfm2", flags)
    replies = {1: reply((10, TIE)), 2: reply((10, TIE), (20, AFTER[10]))}
    assert oracle.judge(body, replies.pop(room), settings, plain) == 0
    with pytest.raises(Failure, match=f"tokens, not {room}"):
        oracle.judge(body, *replies.values(), settings, plain)


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_plain_server_gets_each_samplers_fields(name):
    body, asked = BODY | SAMPLERS[name] | {"backend_sampling": True}, []
    found = reply((10, TIE), (20, AFTER[10]))
    oracle.judge(body, found, SETTINGS, lambda question: asked.append(question) or plain(question), same_bits=True)
    assert [question | {"return_tokens": True} for question in asked] == [body]


@pytest.mark.parametrize("fields", [{"mirostat": 2}, {"prompt": [images.TOKENS[0], 9]}])
def test_a_reply_that_cannot_be_resumed_may_part_only_without_the_same_bits(fields):
    found = reply((12, TIE), (30, AFTER[11]))
    assert oracle.judge(BODY | fields, found, SETTINGS, plain) == 0
    with pytest.raises(Failure, match="is 12, where the plain server has 10"):
        oracle.judge(BODY | fields, found, SETTINGS, plain, same_bits=True)


def test_a_prompt_with_images_is_sent_as_a_string():
    sent = images.spelled({"prompt": [*images.OPENING, 69, -2, 120, 70, -1]})["prompt"]
    assert sent == vision.prompt("a<image>b<image>", vision.image(2, 2, 2), vision.image(1, 2, 2))
    assert images.spelled(BODY) == BODY


@pytest.mark.parametrize(
    ("options", "after"),
    [
        ({}, [10, 14, 15, 16, 21]),
        ({"n_keep": 2, "n_discard": 1}, [10, 11, 12, 14, 15, 16, 21]),
        ({"n_keep": 2, "n_discard": 99}, [10, 11, 12, 16, 21]),
        ({"n_keep": -1}, [10, 11, 12, 13, 15, 16, 21]),
    ],
)
def test_a_full_slot_drops_the_tokens_after_those_that_it_keeps(options, after):
    prompt = [*range(10, 16)]
    contexts = shifts.contexts({"prompt": prompt} | options, [16, 21, 22], 8)
    assert contexts == [prompt, [*prompt, 16], after]
    assert shifts.places(contexts) == [2]


def test_after_a_context_shift_only_a_model_with_one_layer_is_judged():
    body, flags = BODY | {"prompt": [5, 6, 7, 8, 9]}, {"--context-shift": True, "--kv-unified-per-slot": 6}
    right, wrong = (reply((10, TIE), (20, AFTER[10] | {21: value})) for value in (-2.0, -2.1))
    asked = []

    def noted(question):
        asked.append(question["prompt"])
        return plain(question)

    assert oracle.judge(body, right, Settings("llama", flags, one_layer=True), noted) == 0
    assert asked == [[5, 6, 7, 8, 9], [5, 8, 9, 10]]
    with pytest.raises(Failure, match="wrong answer: token 1"):
        oracle.judge(body, wrong, Settings("llama", flags, one_layer=True), plain)
    assert oracle.judge(body, wrong, Settings("lfm2", flags), plain) == 0
    with pytest.raises(Failure, match="wrong answer: token 0"):
        oracle.judge(body, reply((10, TIE | {11: -1.1}), (20, AFTER[10])), Settings("lfm2", flags), plain)


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (Damage("flip", 0.25 + 1 / 32), b"a`\0d"),
        (Damage("zero", 0.25, 64), b"a\0\0\0"),
        (Damage("zero", 0.5), b"ab\0d"),
        (Damage("truncate", 0.5), b"ab"),
    ],
)
def test_a_file_is_damaged_for_one_restore(tmp_path, damage, left):
    (path := tmp_path / "a").write_bytes(whole := b"ab\0d")
    with damaged(path, damage) as changed:
        assert (path.read_bytes(), changed) == (left, left != whole)
    assert path.read_bytes() == whole


def waves(features):
    """The settings and the completions of random waves, each with the most tokens that it can generate."""
    for seed in range(30):
        generator = random.Random(seed)
        settings = draw.settings(generator, "lfm2", features, ())
        clients = walk.Walk(generator, settings, features, ())
        for _ in range(50):
            wave = clients.wave()
            bodies = [request.body for request in wave if request.path == COMPLETION]
            lengths = [len(body["stop"][0]) if body["n_predict"] == 200 else body["n_predict"] for body in bodies]
            yield settings, list(zip(bodies, lengths, strict=True))
            clients.heard(wave, [Reply([7] * length) for length in lengths])


@pytest.mark.parametrize("avoided", [set(), {"context-shift"}])
@pytest.mark.parametrize("overflow", [False, True])
def test_a_wave_outgrows_a_tight_cache_only_with_overflow(avoided, overflow):
    """Stock fails every request of such a wave."""
    fits = {
        sum((len(body["prompt"]) + n) * body.get("n_cmpl", 1) for body, n in wave) < settings.flags["-c"]
        for settings, wave in waves(draw.FEATURES.keys() - avoided - (set() if overflow else {"overflow"}))
    }
    assert fits == {True, not overflow}


@pytest.mark.parametrize("avoided", [set(), {"n-cmpl-shift"}])
def test_a_prompt_fits_its_slot_and_a_reply_may_outgrow_it(avoided):
    outgrown = set()
    for settings, wave in waves(draw.FEATURES.keys() - {"tight-cache"} - avoided):
        assert all(0 < len(body["prompt"]) < settings.shifts_at for body, _ in wave)
        outgrown |= {"n_cmpl" in body for body, n in wave if len(body["prompt"]) + n > settings.shifts_at}
    assert outgrown == ({False} if avoided else {False, True})


def test_every_sampler_is_drawn_for_the_host_and_for_the_backend():
    bodies = [body for _, wave in waves({"samplers", "backend-sampling"}) for body, _ in wave if "seed" in body]
    for name, fields in SAMPLERS.items():
        drawn = [body for body in bodies if all(body.get(key) == value for key, value in fields.items())]
        assert {"backend_sampling" in body for body in drawn} == {False, True}, name


def test_shrinking_keeps_only_what_the_failure_needs():
    waves = [[Request(COMPLETION, {"prompt": [3 * i + j], "id_slot": 0}) for j in range(3)] for i in range(20)]

    def fails(candidate):
        prompts = {request.body["prompt"][0] for wave in candidate.waves for request in wave}
        return {7, 41} <= prompts and "--cache-reuse" in candidate.settings.flags

    found = shrink(Episode(Settings("lfm2", {"-np": 2, "-ub": 8, "--cache-reuse": 4}), waves), fails)
    needed = [[Request(COMPLETION, {"prompt": [token]})] for token in (7, 41)]
    assert found == Episode(Settings("lfm2", {"-np": 2, "--cache-reuse": 4}), needed)


def test_shrinking_drops_needless_sleep_and_restarts():
    needed = Request(RESTORE, {"filename": "a"}, damage=Damage("flip", 0.5))
    start = Episode(SETTINGS, [[replace(needed, asleep=True, restart={})]])
    assert shrink(start, lambda candidate: any(wave[0].damage for wave in candidate.waves)).waves == [[needed]]


def test_an_episode_is_read_as_it_was_written(tmp_path):
    request = Request(
        RESTORE, {"filename": "a"}, damage=Damage("zero", 0.5, 4), asleep=True, restart={"--rs-window": 4}
    )
    saved = Episode(Settings("llama", one_layer=True), [[request]])
    (path := tmp_path / "episode.json").write_text(saved.dumps())
    assert episode.read(path) == saved


def test_an_episode_of_format_1_is_still_read(tmp_path):
    (path := tmp_path / "episode.json").write_text(
        '{"format": 1, "settings": {"architecture": "lfm2", "flags": {"-np": 2}, "lora": true, "mtp": false, "drafter":'
        ' null, "tight": false}, "waves": [[{"path": "/completion", "body": {}, "delay_ms": 2, "hang_up": 3}]]}'
    )
    assert episode.read(path) == Episode(Settings("lfm2", {"-np": 2}, lora=True), [[Request(COMPLETION, {}, 2, 3)]])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", campaign.ARCHITECTURES)
def test_the_adapter_changes_the_answer(server_build, architecture):
    path = server_models.model(server_build, architecture, "target")
    with llama_server.serving(server_build, "-m", path, "--lora", server_models.adapter(path), "-t", 1) as server:
        answers = [server.complete([*range(10, 40)], 1, n_probs=4, lora=[{"id": 0, "scale": s}]) for s in (0, 0.5)]
    assert (
        probabilities.distance(*(answer["completion_probabilities"][0] for answer in answers))
        > 100 * probabilities.TOLERANCE
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "one_layer", "status"),
    [({}, False, 0), ({"--cache-reuse": 8}, False, 1), ({"--cache-reuse": 8}, True, 0)],
)
def test_a_saved_episode_runs_again(tmp_path, flags, one_layer, status):
    """On an attention model of several layers, --cache-reuse gives an inexact answer by design."""
    prompts = [[*range(10, 90)], [*range(10, 20), *range(22, 91)]]
    settings = Settings("llama", flags, one_layer=one_layer)
    saved = Episode(settings, [[Request(COMPLETION, BODY | {"prompt": prompt})] for prompt in prompts])
    (path := tmp_path / "episode.json").write_text(saved.dumps())
    found = support.report("fuzz-server", "--stock", "--quick-build", "--again", path, status=status)
    assert [finding["kind"] for finding in found["findings"]] == ["wrong answer"] * status


@pytest.mark.slow
def test_stocks_bug_in_cache_reuse_is_found_and_shrunk(tmp_path):
    others = [word for name in draw.FEATURES if name != "cache-reuse" for word in ("--avoid", name)]
    options = ["--stock", "--quick-build", "--arch", "mamba2", "--seed", 1, "--findings", 1, "-o", tmp_path]
    [finding] = support.report("fuzz-server", *options, "--use", "cache-reuse", *others, status=1)["findings"]
    assert "--cache-reuse" in finding["settings"]
    [path] = tmp_path.iterdir()
    assert sum(map(len, episode.read(path).waves)) <= 5
    again = support.llamaroll("fuzz-server", "--stock", "--quick-build", "--again", path, status=1)
    assert again.stdout.startswith(finding["kind"])


@pytest.mark.parametrize(
    ("content", "words"),
    [({"format": 4}, "too new"), ([], "not an episode"), ({"format": 1, "settings": {}}, "not an episode")],
)
def test_a_file_that_is_no_episode_is_refused(tmp_path, content, words):
    (path := tmp_path / "episode.json").write_text(json.dumps(content))
    assert words in support.error("fuzz-server", "--again", path)


@pytest.mark.parametrize(("name", "kind", "at"), [("../a", "flip", 0.5), ("a", "burn", 0.5), ("a", "flip", 1)])
def test_an_episode_with_impossible_damage_is_refused(tmp_path, name, kind, at):
    request = {"path": RESTORE, "body": {"filename": name}, "damage": {"kind": kind, "at": at}}
    content = {"format": 2, "settings": {"architecture": "lfm2"}, "waves": [[request]]}
    (path := tmp_path / "episode.json").write_text(json.dumps(content))
    assert "damage" in support.error("fuzz-server", "--again", path).partition("is not an episode")[2]


def test_an_unknown_feature_is_refused():
    assert "unknown feature" in support.error("fuzz-server", "--avoid", "draft")
