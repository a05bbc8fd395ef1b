"""`serve` and `run`, on the tools of a quick build. tests/test_wheel.py has the downloads."""

import os
import re
import shlex
from contextlib import closing, contextmanager

import httpx2
import pytest
import support

from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.checks.server.gpus import NEW_CUDA
from llamaroll.cli import advice, server_settings
from llamaroll.harness import lab, llama_server, rpc, server_models
from llamaroll.harness.loopback import Listener
from llamaroll.harness.pool import Worker
from llamaroll.harness.server_models import MTP

NGRAMS = "--spec-type ngram-mod --spec-ngram-mod-n-max 7"


def started(server_build, architecture, *flags, env=None):
    """Returns what `serve` says that it runs. --version ends the server at once."""
    model = server_models.model(server_build, architecture, "target")
    done = support.llamaroll("serve", "--quick-build", model, *flags, "--version", env=env)
    assert "llamaroll's series" in done.stderr + done.stdout
    return next(line for line in done.stderr.splitlines() if line.startswith("llama-server -m"))


@contextmanager
def served(model, *flags, env=None):
    command = [*support.COMMAND, "serve", "--quick-build", model, "-c", 1024, "-t", 1, *flags]
    with (
        Listener("serve", command, os.environ | (env or {})) as listener,
        httpx2.Client(base_url=f"http://{listener.endpoint}", trust_env=False, timeout=60) as http,
    ):
        listener.wait_until(lambda: http.get("/health").is_success)
        yield http, listener


def test_it_passes_on_doctors_advice(server_build):
    assert started(server_build, "qwen35").endswith(f" --cors-origins localhost {NGRAMS} --gdn-replay ...")
    assert started(server_build, "llama").endswith(" --cors-origins localhost ...")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "quant", "flags", "env", "wanted"),
    [
        ("qwen35", None, "", {}, True),
        ("qwen35", None, "-fa on -ctk f16 -ngl 99 --device none --no-repack", {}, True),
        ("qwen35", None, "--lora ADAPTER", {}, True),
        ("qwen35", None, "--no_same_bits", {}, False),
        ("qwen35", None, "--flash-attn off", {}, False),
        ("qwen35", None, "-ctk f32", {}, False),
        ("qwen35", None, "-ctk f32 --same-bits", {}, True),
        ("qwen35", None, "", {"LLAMA_ARG_CACHE_TYPE_V": "bf16"}, False),
        ("qwen35", None, "", {"LLAMA_ARG_NO_SAME_BITS": ""}, False),
        ("qwen35", None, "", {"LLAMA_SAME_BITS": "0"}, False),
        ("qwen35", None, "--same-bits", {"LLAMA_SAME_BITS": "0", "LLAMA_ARG_SAME_BITS": "off"}, True),
        ("qwen35", None, "", {"XDG_CONFIG_HOME": "FOLDER"}, False),
        ("qwen35", None, "--rpc ENDPOINT", {}, False),
        ("qwen35", "Q4_0", "", {}, True),
        ("qwen35", "IQ4_XS", "", {}, True),
        ("qwen35", "BF16", "-ctk q8_0 -ctv q4_0", {}, True),
        ("qwen35", None, "-ctk q5_0 -ctv q8_0", {}, False),
        ("mamba2", None, "-fa off", {}, True),
        ("llama", None, "", {}, False),
        ("llama", None, "--same-bits", {}, True),
        ("llama", None, "", {"LLAMA_SAME_BITS": "1"}, True),
    ],
)
def test_it_drafts_only_where_the_server_has_the_same_bits(
    server_build, tmp_path, architecture, quant, flags, env, wanted
):
    model = server_models.model(server_build, architecture, "target")
    if quant:
        with closing(Worker(server_build)) as worker:
            worker.call(lab.quantize, model, model := tmp_path / "model.gguf", quant)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\nfa = off ; slower here\n")
    with rpc.Server(server_build) as remote:
        names = {"ENDPOINT": remote.endpoint, "FOLDER": str(tmp_path)}
        names["ADAPTER"] = server_models.adapter(model) if "ADAPTER" in flags else ""
        env = {name: names.get(value, value) for name, value in env.items()} | {"GGML_RPC_NO_RDMA": "1"}
        with served(model, *(names.get(word, word) for word in flags.split()), env=env) as (http, listener):
            drafts = {slot["speculative"] for slot in http.get("/slots").json()}
            assert (http.get("/props").json()["same_bits"], drafts) == (wanted, {wanted})
            assert bool(re.search(f"Drafts are off.*{NGRAMS}", listener.output().decode())) != wanted


@pytest.mark.slow
def test_it_does_not_draft_where_the_promise_is_unknown_and_names_the_option(server_build):
    def drafts(architecture, flags):
        model = server_models.model(server_build, architecture, "target")
        found = advice.drafts(Choice(), server_build, model, server_settings.given(flags.split()))
        return shlex.join(found.flags), shlex.join(found.option)

    for flags in ("--context-shift", "-m other.gguf", "--no-same-bits"):
        assert drafts("qwen35", flags) == ("", f"{NGRAMS} --gdn-replay")
    assert drafts("llama", "") == ("", f"--same-bits {NGRAMS}")


def test_flags_override_variables_and_those_the_files(tmp_path, monkeypatch):
    (tmp_path / "llama.cpp").mkdir()
    text = (
        "t = 1\nctk = q8_0 # small\nLLAMA_ARG_DEVICE = none\n[*]\nt = 2\nfa=on\nno-same-bits = true\n[other]\nc = 9\n"
    )
    (tmp_path / "llama.cpp/config.ini").write_text(text)
    monkeypatch.setattr(server_settings, "_SYSTEM_FILE", tmp_path / "absent")
    monkeypatch.setattr(os, "environ", {"XDG_CONFIG_HOME": str(tmp_path)})
    wanted = {"threads": "1", "cache-type-k": "q8_0", "device": "none", "flash-attn": "on", "same-bits": "0"}
    assert server_settings.given() == wanted
    os.environ.update(LLAMA_ARG_FLASH_ATTN="off", LLAMA_ARG_THREADS="3", LLAMA_ARG_NO_CONTEXT_SHIFT="")
    wanted |= {"flash-attn": "off", "context-shift": "0", "threads": "4", "same-bits": "1"}
    assert server_settings.given(["--same_bits", "--threads", "4"]) == wanted


@pytest.mark.slow
def test_a_build_without_the_web_ui_serves_a_chat_page_unless_the_user_chooses(server_build, tmp_path):
    model = server_models.model(server_build, "qwen35", "target")
    (tmp_path / "index.html").write_text("my own page")

    def page(*flags, env=None):
        with served(model, *flags, env=env) as (http, _):
            return http.get("/")

    found = page("--api-key", "secret")
    assert found.headers["Content-Type"].startswith("text/html")
    assert "v1/chat/completions" in found.text
    assert page("--path", tmp_path).text == page(env={"LLAMA_ARG_STATIC_PATH": str(tmp_path)}).text == "my own page"
    assert page("--no-ui").status_code == 404


@pytest.mark.parametrize(
    ("base", "settings", "wanted"),
    [
        ("0.3.38", {"LLAMA_BUILD_UI": "OFF", "LLAMA_USE_PREBUILT_UI": "OFF"}, True),
        ("0.3.38", {"LLAMA_USE_PREBUILT_UI": "OFF"}, True),
        ("0.3.38", {"LLAMA_BUILD_UI": "ON", "LLAMA_USE_PREBUILT_UI": "OFF"}, False),
        ("0.3.38", {"LLAMA_BUILD_UI": "OFF", "LLAMA_USE_PREBUILT_UI": "1"}, False),
        (None, {"LLAMA_BUILD_UI": "OFF", "LLAMA_USE_PREBUILT_UI": "OFF"}, False),
    ],
)
def test_the_chat_page_never_hides_a_web_ui(tmp_path, base, settings, wanted):
    assert Build(tmp_path, (), {"base": base, "options": {"cmake": settings}}).lacks_ui == wanted


@pytest.mark.slow
def test_only_its_own_page_may_call_it(server_build):
    model = server_models.model(server_build, "qwen35", "target")

    def status(http, **headers):
        """A browser sends a POST of plain text without asking first."""
        body = '{"prompt": [5, 6], "n_predict": 1}'
        return http.post("/completion", content=body, headers=headers | {"Content-Type": "text/plain"}).status_code

    with served(model) as (http, listener):
        port, page = listener.port, "http://page.example"
        assert status(http) == 200
        for host in (f"127.0.0.1:{port}", f"localhost:{port}"):
            assert status(http, Host=host, Origin=f"http://{host}") == 200
        for origin in (page, "null", f"http://127.0.0.1:{port + 1}", f"http://localhost:{port}"):
            assert status(http, Origin=origin) == 403
        assert status(http, Host=f"page.example:{port}", Origin=f"{page}:{port}") == 403
        assert http.get("/slots", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert "Access-Control-Allow-Origin" not in http.options("/completion", headers={"Origin": page}).headers
    for flags, env in ((["--cors-origins", page], {}), ([], {"LLAMA_ARG_CORS_ORIGINS": page})):
        with served(model, *flags, env=env) as (http, _):
            assert [status(http, Origin=origin) for origin in (page, "http://other.example")] == [200, 403]


@pytest.mark.slow
def test_on_a_gpu_a_head_drafts_if_that_changes_no_bit(server_build):
    build = Choice(backend="rpc", quick_build=True).build(TOOLS)
    spy = llama_server.spy(build)
    spy["LD_PRELOAD"] += f" {build.library()}"  # The spy would not find a library that Python loads.

    def drafts(keys, card, *flags):
        model = server_models.model(server_build, "qwen35", "target", keys)
        done = support.llamaroll(
            "serve", "--quick-build", "--backend", "rpc", model, *flags, "--version", env=spy | card
        )
        return re.findall(r"(?m)^llama-server -m .*--spec-type (\S+)", done.stderr)

    assert drafts(MTP, NEW_CUDA) == drafts(MTP, NEW_CUDA, "-ngl", 99, "-c", 512, "-fa", "on") == ["draft-mtp"]
    assert drafts(MTP, {}) == drafts({}, NEW_CUDA) == drafts(MTP, NEW_CUDA, "-ngl", 2) == []
    for flags in ("-ngl 0", "-ctk q8_0", "-fa off", "--no-same-bits", "-nkvo", "-c 512", "--lora adapter.gguf"):
        assert drafts(MTP, NEW_CUDA, *flags.split()) == []
    assert drafts(MTP, NEW_CUDA, "--device", "none") == ["ngram-mod"]


def test_the_users_own_choices_win_and_are_not_printed(server_build):
    line = started(server_build, "qwen35", "--spec-type", "none", "-t", 1, "--cors-origins", "*", "--api-key", "secret")
    assert line.endswith(".gguf ...")
    assert "--spec-type" not in started(server_build, "qwen35", env={"LLAMA_ARG_GDN_REPLAY": "0"})


@pytest.mark.parametrize("name", ["missing.gguf", "models/missing.gguf", "/no/such/model"])
def test_a_missing_file_is_not_taken_for_a_download(name):
    message = support.error("serve", name)
    assert name in message
    assert "download" not in message


@pytest.mark.slow
def test_run_builds_any_tool_by_name_and_leaves_other_programs_alone(server_build):
    assert "usage" in support.llamaroll("run", "--quick-build", "--", "llama-simple", status=1).stdout
    assert "cannot run llama-swap" in support.error("run", "--quick-build", "--", "llama-swap")
