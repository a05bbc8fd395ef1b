"""The patched tools, as real programs."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import support

from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS, compiler
from llamaroll.build.result import Build
from llamaroll.checks.server import speculation
from llamaroll.checks.server.answers import UNPACED
from llamaroll.harness import llama_server, server_models
from llamaroll.source import recipe

pytestmark = pytest.mark.slow

PROMPT = (
    "<|im_start|>user\nCopy this text, but write dog for cat: The cat sat on the mat. The cat saw a bird. "
    "The bird saw the cat and flew away. The cat went back to the mat.<|im_end|>\n<|im_start|>assistant\n"
)
MODES = pytest.mark.parametrize("mode", [["--no-gdn-replay"], ["--gdn-replay"]], ids=["snapshots", "replay"])


@pytest.fixture(scope="module")
def build(server_build):
    return server_build


@pytest.fixture(scope="module")
def target(talking):
    return talking("talking-hybrid")


def serving(build, model, *arguments, **env):
    return llama_server.serving(
        build, "-m", model, *llama_server.EXACT, *arguments, env=llama_server.spy(build) | UNPACED | env
    )


@pytest.fixture(scope="module")
def plain(build, target):
    with serving(build, target) as running:
        return running.complete(PROMPT, 48)


@pytest.fixture
def drafter(talking):
    def arguments(kind):
        if kind == "n-gram":
            return ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 20]
        return [
            "--spec-type",
            "draft-simple",
            "-md",
            talking({"hybrid": "talking-drafter", "attention": "smollm2"}[kind]),
        ]

    return arguments


@MODES
@pytest.mark.parametrize("kind", ["hybrid", "attention", "n-gram"])
def test_every_drafter_gives_plain_text(build, target, plain, drafter, kind, mode):
    with serving(build, target, *drafter(kind), *mode) as running:
        assert running.complete(PROMPT, 48)["tokens"] == plain["tokens"]
        assert running.rejections > 0
        assert sum(kept for kept, _ in running.rounds) > 0
        assert bool(running.checkpoints) == (kind != "attention" and "--no-gdn-replay" in mode)
        assert "cannot be rolled back" not in running.log


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--no-gdn-replay"],
        ["--gdn-replay"],
        ["--rs-window", 0],
        ["--rs-window", 1],
        ["--gdn-replay", "--rs-window", 1],
    ],
    ids=str,
)
def test_the_example_gives_plain_text(build, target, plain, drafter, options):
    arguments = [
        "-m",
        target,
        *drafter("hybrid"),
        *options,
        *llama_server.EXACT,
        "-c",
        512,
        "--temp",
        0,
        "--ignore-eos",
    ]
    command = [build.bin_dir / "llama-speculative-simple", *map(str, arguments), "-n", "48", "-p", PROMPT]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert plain["content"] in done.stdout
    assert "cannot be rolled back" not in done.stderr


def test_a_drafter_drafts_the_same_from_checkpoints_and_from_its_log(build, talking, drafter):
    """A wrong state in the drafter never shows in the text, only in what is accepted."""
    rounds = []
    for options in ([], ["--rs-window", 0]):
        with serving(build, talking("smollm2"), *drafter("hybrid"), *options) as running:
            running.complete(PROMPT, 48)
            assert running.rejections > 2
            assert bool(running.checkpoints) == bool(options)
            rounds.append(running.rounds)
    assert rounds[0] == rounds[1]


@MODES
@pytest.mark.quick(mode=["--gdn-replay"])
def test_an_mtp_head(build, mode):
    model, prompt = server_models.model(build, "qwen35", "target", server_models.MTP), [*range(10, 40)]
    with serving(build, model) as alone, serving(build, model, "--spec-type", "draft-mtp", *mode) as running:
        assert running.complete(prompt, 300)["tokens"] == alone.complete(prompt, 300)["tokens"]
        assert running.rejections >= 100
        assert not running.checkpoints


@MODES
def test_slots_do_not_disturb_each_other(build, target, drafter, mode):
    topics = ["the sea", "a red fox", "prime numbers", "baking bread", "the moon", "trains"]
    prompts = [f"<|im_start|>user\nTell me about {topic}.<|im_end|>\n<|im_start|>assistant\n" for topic in topics]
    with serving(build, target) as alone:
        expected = [alone.complete(prompt, 20, cache_prompt=False)["content"] for prompt in prompts]

    def cancel(prompt):
        body = {"prompt": prompt + "Well,", "n_predict": 400, "stream": True, "ignore_eos": True}
        with running.http.stream("POST", "/completion", json=body) as reply:
            next(reply.iter_lines())

    with serving(build, target, "-np", 4, *drafter("hybrid"), *mode) as running, ThreadPoolExecutor(6) as threads:
        jobs = [(threads.submit(running.complete, prompt, 20), threads.submit(cancel, prompt)) for prompt in prompts]
        assert [(job.result()["content"], cancelled.result()) for job, cancelled in jobs] == [
            (text, None) for text in expected
        ]
        assert [choice["content"] for choice in running.complete(prompts[0], 20, n_cmpl=3)] == [expected[0]] * 3
        assert "cancel task" in running.log
        assert running.rejections > 0


def test_the_fixes_alone_survive_a_rewind_that_a_sliding_window_refuses():
    """The second prompt leaves the first where the draft model has no cells any more."""
    build = Choice(up_to="fixes", quick_build=True).build(("llama-server",))
    target, drafter = server_models.model(build, "llama", "target"), server_models.model(build, "gemma3", "drafter")
    first = [5 + i * i % 100 for i in range(900)]
    with (
        serving(build, target) as alone,
        serving(build, target, "--spec-type", "draft-simple", "-md", drafter, "-ub", 16) as running,
    ):
        running.complete(first, 4)
        assert running.complete([*first[:100], 4], 9)["tokens"] == alone.complete([*first[:100], 4], 9)["tokens"]
        assert "cannot be rolled back" in running.log


def test_a_stock_cpu_backend_gets_no_replay_op(build, stock_server_build, tmp_path):
    """It would accept the op, and call a null pointer."""
    mixed = Build.at(shutil.copytree(build.folder, tmp_path / "mixed", symlinks=True))
    for library in stock_server_build.lib_dir.glob("libggml-cpu*"):
        shutil.copyfile(library, mixed.lib_dir / library.name)
    model, prompt = server_models.model(build, "qwen35", "target"), [*range(10, 40)]
    with serving(build, model) as ours:
        right = ours.complete(prompt, 20)["tokens"]
    for options, mode in (([], "checkpoints"), (["--gdn-replay"], "replay")):
        with serving(mixed, model, *options) as running:
            assert running.complete(prompt, 20)["tokens"] == right
            assert f"rollback: target = {mode}" in running.log


def test_refused_rewinds_cost_time_and_nothing_else():
    """The fault makes the drafter refuse every one."""
    build = Choice(patch=(support.ROOT / "patches/faults/drafter-snapshots.patch",), quick_build=True).build(TOOLS)
    model, prompt = server_models.model(build, "qwen35", "target"), [*range(10, 40)]
    arguments = ["--spec-type", "draft-simple", "-md", model]
    with serving(build, model) as alone, serving(build, model, *arguments) as running:
        reply = running.complete(prompt, 30)
        assert reply["tokens"] == alone.complete(prompt, 30)["tokens"]
        assert "cannot be rolled back" in running.log
        assert running.rounds
        assert not running.rejections  # the drafter is the target, so only a wrong state could be rejected
    command = [build.bin_dir / "llama-speculative-simple", "-m", model, *arguments, *llama_server.EXACT, "--temp", "0"]
    done = subprocess.run(
        [*command, "--ignore-eos", "-n", "30", "-p", "abc"], capture_output=True, text=True, check=True
    )
    assert "cannot be rolled back" in done.stderr
    assert "accept    = 100.000%" in done.stderr


@pytest.mark.parametrize(
    ("options", "line"),
    [
        (["--no-gdn-replay"], r"target = checkpoints \([\d.]+ MiB\), draft = none"),
        ([], r"target = replay \(window 4,"),
        (["-ub", 4], "target = checkpoints"),
        (["--gdn-replay"], r"target = replay \(window 8,"),
        (["--gdn-replay", "--rs-window", 20], r"target = replay \(window 20,"),
        (["--gdn-replay", "--rs-window", 0], "target = checkpoints"),
        (["--rs-window", 2], r"target = replay \(window 2,"),
        (["--no-gdn-replay", "--rs-window", 2], r"target = snapshots \(window 2,"),
        (["--spec-type", "ngram-mod", "--gdn-replay", "--rs-window", 16], r"target = replay \(window 16,"),
        (["--spec-type", "ngram-mod"], r"target = replay \(window 4,"),
        (["--spec-type", "ngram-mod", "--no-gdn-replay"], "target = checkpoints"),
        (["--spec-type", "ngram-mod", "--gdn-replay"], r"target = replay \(window 64,"),
    ],
    ids=str,
)
@pytest.mark.quick(options=[])
@pytest.mark.quick(options=["--no-gdn-replay"])
@pytest.mark.quick(options=["--no-gdn-replay", "--rs-window", 2])
def test_the_start_up_line(build, options, line):
    with serving(build, server_models.model(build, "qwen35", "target"), *options) as running:
        running.complete([10], 1)
        assert len(re.findall(f"rollback: {line}", running.log)) == 1


@pytest.mark.parametrize(
    ("options", "env", "target", "draft"),
    [
        (["--spec-draft-n-max", 4], {}, "replay (window 4,", "replay (window 5,"),
        (["--spec-draft-n-max", 4, "--no-gdn-replay"], {}, "snapshots (window 4,", "checkpoints"),
        (["--spec-draft-n-max", 16, "--no-gdn-replay"], {}, "checkpoints", "checkpoints"),
        (["--spec-draft-n-max", 24], {}, "replay (window 16,", "replay (window 25,"),
        (["--spec-draft-n-max", 24, "--gdn-replay"], {}, "replay (window 24,", "replay (window 25,"),
        (["--spec-type", "ngram-mod"], {}, "replay (window 4,", "replay (window 65,"),
        (["--no-gdn-replay"], {"SPY_BACKEND": "MTL"}, "checkpoints", "checkpoints"),
        (["--gdn-replay"], {"SPY_BACKEND": "MTL"}, "replay", "replay"),
    ],
    ids=str,
)
@pytest.mark.quick(options=["--spec-draft-n-max", 4])
def test_a_draft_model_gets_no_larger_or_slower_mode_unasked(build, options, env, target, draft):
    model = server_models.model(build, "qwen35", "target")
    # A drafter of the same shape would have the same weights, and none of its drafts would be rejected.
    drafter = server_models.model(build, "qwen35", "drafter", {"feed_forward_length": 96})
    with serving(build, model, "--spec-type", "draft-simple", "-md", drafter, *options, **env) as running:
        running.complete([*range(10, 40)], 20)
        assert re.search(f"rollback: target = {re.escape(target)}.*, draft = {re.escape(draft)}", running.log)
        assert (running.rejections > 0, "cannot be rolled back" in running.log) == (True, False)


@pytest.mark.parametrize(("options", "checkpoints"), [([], set()), (["--rs-window", 0], {"qwen35", "deepseek4"})])
@pytest.mark.quick
def test_deepseek_v4_drafts_from_its_rings_or_from_checkpoints(build, options, checkpoints):
    model, drafter = (server_models.model(build, name, name) for name in ("qwen35", "deepseek4"))
    with serving(build, model, "--spec-type", "draft-simple", "-md", drafter, "--gdn-replay", *options) as running:
        running.complete([*range(10, 40)], 20)
        assert (running.checkpoints, running.rejections > 0) == (checkpoints, True)
        assert "cannot be rolled back" not in running.log


@pytest.mark.parametrize("base", ["0.3.38", "0.3.35"])
def test_the_mtp_depth_in_the_server(base):
    build, cuda = Choice(base=base, quick_build=True).build(TOOLS), {"SPY_BACKEND": "CUDA"}
    assert speculation.mtp_depth(build, **cuda) == 2
    assert speculation.mtp_depth(build, "--spec-draft-n-max", 3, **cuda) == 3
    assert speculation.mtp_depth(build, LLAMA_ARG_SPEC_DRAFT_N_MAX="3", **cuda) == 3
    assert speculation.mtp_depth(build, "--spec-draft-n-min", 3, **cuda) == 3
    assert speculation.mtp_depth(build, "-ngl", 0, **cuda) == speculation.mtp_depth(build, "-dev", "none", **cuda) == 3
    assert speculation.mtp_depth(build, SPY_BACKEND="MTL") == 3


TRUTH_TABLE = r"""
#include "speculative.h"
#include <cstdio>
#if __has_include("rollback.cpp")
#include "rollback.cpp"
#endif

int main() {
    for (int a = 0; a < COMMON_SPECULATIVE_TYPE_COUNT; ++a) for (int b = 0; b < COMMON_SPECULATIVE_TYPE_COUNT; ++b)
    for (const char * backend : { "CUDA", "ROCm", "MTL", "Vulkan", "CPU" })
    for (int layers : { -2, -1, 0, 5 }) for (bool set : { false, true }) {
        common_params_speculative spec;
        spec.types = { (common_speculative_type) a, (common_speculative_type) b };
        spec.draft.n_max_set = set;
        spec.draft.n_max = common_speculative_default_n_max(spec, layers, { "CPU", backend });
        printf("%s %s %s %d %d %d %u\n", common_speculative_type_to_str(spec.types[0]).c_str(),
            common_speculative_type_to_str(spec.types[1]).c_str(), backend, layers, set,
            spec.draft.n_max, spec.need_n_rs_seq());
    }
}
"""


@pytest.mark.parametrize("base", ["0.3.38", "0.3.35"])
def test_the_whole_table_of_the_mtp_depth(tmp_path, base):
    build, source = Choice(base=base, quick_build=True).build(TOOLS), tmp_path / "source"
    recipe.choose(base=base).tree().mirror(source, tmp_path / "index")
    (tmp_path / "table.cpp").write_text(TRUTH_TABLE)
    flags = [f"-I{source / part}" for part in ("common", "include", "ggml/include", "vendor")]
    flags += [f"-L{build.lib_dir}", f"-Wl,-rpath,{build.lib_dir}", "-lllama-common", "-lllama", "-lggml", "-lggml-base"]
    subprocess.run([*compiler("CXX"), "-std=c++17", "table.cpp", *flags], cwd=tmp_path, check=True)
    rows = [line.split() for line in subprocess.check_output(["./a.out"], cwd=tmp_path, text=True).splitlines()]
    for *types, backend, layers, chosen, depth, window in rows:
        models = {kind for kind in types if kind.startswith("draft-")}
        lowered = models == {"draft-mtp"} and backend == "CUDA" and layers != "0" and chosen == "0"
        assert (depth, window) == (("2", "2") if lowered else ("3", "3" if models - {"draft-simple"} else "0"))
    assert {row[-2] for row in rows} == {"2", "3"}


@pytest.mark.parametrize("stock", [False, True], ids=["patched", "stock"])
@pytest.mark.quick(stock=False)
def test_a_prompt_that_goes_back_into_a_restored_window(tmp_path, stock):
    def logprobs(prompt, **options):
        reply = running.complete(prompt, 1, n_probs=5, **options)
        return [entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]]

    build, long = Choice(stock=stock, quick_build=True).build(TOOLS), list(range(5, 65))
    short = [*long[:50], 99]
    with serving(
        build, server_models.model(build, "gemma3", "target"), "--swa-full", "--slot-save-path", tmp_path
    ) as running:
        fresh = logprobs(short, cache_prompt=False)
        logprobs(long)
        running.post("/slots/0?action=save", filename="slot")
        running.post("/slots/0?action=restore", filename="slot")
        assert (logprobs(short) == pytest.approx(fresh, abs=1e-4)) is not stock
