import shlex
import shutil

import pytest
import support

from llamaroll import _progress
from llamaroll.build.choice import Choice
from llamaroll.checks.driver import diagnosis
from llamaroll.cli import advice
from llamaroll.harness import pool, tested
from llamaroll.native.context import Context, Settings
from llamaroll.report import doctor

NGRAMS = "--spec-type ngram-mod --spec-ngram-mod-n-max 7"


@pytest.mark.slow
def test_a_split_hybrid_is_exact_and_gets_replay_mode(patched, stock, open_model, tmp_path):
    parts = support.split(support.tiny_model("qwen35"), tmp_path / "it's mine.gguf", tensors=20)
    found = support.report("doctor", parts[-1])
    assert (found["format"], found["holds"], found["architecture"], found["files"]) == (1, True, "qwen35", 3)
    assert {each["scenario"]: each["verdict"] for each in found["results"]} == dict.fromkeys(diagnosis.CORE, "exact")
    assert [mode["mode"] for mode in found["modes"]] == ["replay", "snapshots", "checkpoints"]
    for mode in found["modes"]:
        settings = Settings(window=mode["window"], replay=mode["mode"] == "replay", sequences=1)
        with Context(open_model("qwen35"), settings) as context:
            assert mode["bytes"] == context.recurrent_bytes > 0
    failures = {each["scenario"]: each["verdict"] for each in found["stock"]["failures"]}
    assert failures["moved-cell"] == "wrong"
    assert "isolation" not in failures
    server = ["llama-server", "-m", str(parts[0]), "--cors-origins", "localhost", *NGRAMS.split(), "--gdn-replay"]
    assert shlex.split(found["server_command"]) == ["llamaroll", "run", "--", *server]


@pytest.mark.slow
def test_drafts_that_could_change_the_text_are_only_named(patched):
    found = support.report("doctor", support.tiny_model("llama"), "--quick")
    assert found["server_command"].endswith(".gguf --cors-origins localhost")
    assert found["drafts_option"] == f"--same-bits {NGRAMS}"
    text = support.llamaroll(
        "doctor", support.tiny_model("qwen35"), "--quick", env={"LLAMA_ARG_FLASH_ATTN": "0"}
    ).stdout
    assert "--cors-origins localhost\nDrafts are off" in text
    assert "\nThe same bits are off, since they would be slower with flash attention off.\n" in text
    assert "only on request" in found["same_bits_off_since"]


def test_stock_is_shown_as_wrong_and_gets_no_command(stock, tmp_path):
    model = shutil.copy(support.tiny_model("granitehybrid"), tmp_path / "\x1b[31m.gguf")
    text = support.llamaroll("doctor", model, "--stock", "--quick", status=1).stdout
    assert "Modes: checkpoints" in text
    assert "The contract does not hold" in text
    assert "--scenario fork-then-save" in text
    assert "llama-server" not in text
    assert "\x1b" not in text


def test_the_modes_and_their_sizes_need_only_the_header_and_decide_the_flags(patched, open_model):
    wanted = {
        "jamba": (["replay", "checkpoints"], f"{NGRAMS} --gdn-replay"),
        "deepseek4": (["replay", "snapshots", "checkpoints"], f"{NGRAMS} --gdn-replay"),
        "rwkv7": (["replay", "checkpoints"], f"{NGRAMS} --gdn-replay"),
        "llama": (["attention"], NGRAMS),
    }

    def modes(worker, name):
        [model] = tested.models(patched, files=[support.tiny_model(name)])
        return diagnosis.modes(worker, model)

    for name, found in zip(wanted, pool.spread(patched, modes, wanted, jobs=1), strict=True):
        assert ([mode.name for mode in found], " ".join(advice.ngram_flags(patched, found))) == wanted[name]
        for mode in found if name != "llama" else []:
            settings = Settings(window=mode.window, replay=mode.name == "replay", sequences=1)
            with Context(open_model(name), settings) as context:
                assert mode.size == context.recurrent_bytes > 0


def test_without_replay_mode_only_a_model_with_snapshots_gets_drafts(patched):
    snapshots, checkpoints = diagnosis.Mode("snapshots", 16, None), diagnosis.Mode("checkpoints", 0, None)
    assert advice.ngram_flags(patched, [snapshots, checkpoints]) == (*NGRAMS.split(), "--rs-window", "7")
    assert advice.ngram_flags(patched, [checkpoints]) == ()


def test_the_command_keeps_the_choice_of_library(patched, tmp_path):
    def command(choice):
        return doctor.server_command("llamaroll", choice, tmp_path / "m", []).replace(f"{tmp_path}/", "")

    assert command(Choice(backend="cuda", gpu_layers=3)) == "llamaroll run --backend cuda -- llama-server -m m -ngl 3"
    assert command(Choice(lib=tmp_path, include=(tmp_path,))) == "llama-server -m m"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "words"),
    [(3, "not a GGUF"), (5000, "Check that the file is whole"), (-5000, "Check that the file is whole")],
)
def test_a_damaged_model_is_an_error(patched, tmp_path, size, words):
    (tmp_path / "cut.gguf").write_bytes(support.tiny_model("qwen35").read_bytes()[:size])
    assert words in support.error("doctor", tmp_path / "cut.gguf")


def test_progress_in_a_file_tells_the_time_left(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(_progress.time, "monotonic", lambda: now[0])
    with _progress.progress("Checking") as report:
        for done, now[0] in enumerate([0, 15, 20, 25]):
            report(done, 5)
    assert capsys.readouterr().err == "Checking: 3 of 5, about 10 s left\n"
