"""The server's side of swa-evicted, which no scenario reaches."""

import contextlib
import socket
import subprocess
import time

import httpx2
import pytest

from llamaroll.build.options import TOOLS
from llamaroll.cli.common import Choice
from llamaroll.models import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The sliding-window control, with a tokenizer, which the server needs."""
    tokenizer = {"tokenizer.ggml.model": "test", "tokenizer.ggml.tokens": [f"t{i}" for i in range(128)]}
    keys = tiny.keys_of("gemma3") | tokenizer
    monkeypatch.setattr(tiny, "keys_of", lambda _: keys)
    tiny.write(tmp_path / "model.gguf", "gemma3", "0.3.38")
    return tmp_path / "model.gguf"


@contextlib.contextmanager
def serving(build, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -np 1 -c 512 --swa-full -fa off -ctk f32 -ctv f32 --cache-ram 0"
    command = [build.bin_dir / "llama-server", "-m", model, "--slot-save-path", model.parent, *options.split()]
    with (
        subprocess.Popen(command) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None
                with contextlib.suppress(httpx2.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield lambda path, **body: http.post(path, json=body).raise_for_status().json()
        finally:
            server.terminate()


@pytest.mark.parametrize("stock", [False, True], ids=["patched", "stock"])
def test_a_prompt_that_goes_back_into_a_restored_window(model, stock):
    def logprobs(prompt, **options):
        reply = post("/completion", prompt=prompt, n_predict=1, temperature=0, n_probs=5, **options)
        return [entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]]

    long = list(range(3, 63))
    short = [*long[:50], 99]
    with serving(Choice(stock=stock).build(TOOLS), model) as post:
        fresh = logprobs(short, cache_prompt=False)
        logprobs(long)
        post("/slots/0?action=save", filename="slot")
        post("/slots/0?action=restore", filename="slot")
        assert (logprobs(short) == pytest.approx(fresh, abs=1e-4)) is not stock
