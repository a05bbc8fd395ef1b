"""Slot files between modes, releases, stock and the files of a model."""

import json
import struct

import pytest
import support

from llamaroll.checks.server import slots
from llamaroll.checks.server.client import connected, text
from llamaroll.harness import llama_server, server_models

MODES = [("--gdn-replay", "--rs-window", 40), (), ("--rs-window", 3), ("--no-gdn-replay",)]
KINDS = ["qwen35", "kimi-k3", "nemotron_h", "jamba", "lfm3", "rwkv7", "qwen4exp", "zaya1", "minimax-01", "deepseek4"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", KINDS)
def test_a_file_of_any_mode_loads_in_stock_and_in_any_mode(server_build, stock_server_build, architecture):
    for mode in MODES:
        with slots.saved(server_build, *mode, architecture=architecture) as file:
            for build, flags in [(stock_server_build, ()), *((server_build, other) for other in MODES)]:
                with connected(build, *slots.flags(file), *flags, architecture=architecture) as client:
                    assert slots.resumes(client), (mode, flags)


@pytest.mark.slow
def test_a_file_of_stock_loads_with_its_checkpoints(server_build, stock_server_build, tmp_path):
    prompt, flags = text(300, 1), slots.flags(tmp_path / "slot")
    with connected(stock_server_build, *flags) as client:
        client.ask(prompt, 20)
        assert slots.act(client.server, "save") == ""
    with connected(server_build, *flags, "--no-same-bits") as client:  # Stock's state has stock's rounding.
        assert slots.act(client.server, "restore") == ""
        assert client.again(prompt, [5]) == 4


def with_notes(file, **notes):
    """Gives a file these notes and its pins, as version 1, which has no checksums."""
    state, _, rest = file.read_bytes().partition(b"SNOT")
    version, size = struct.unpack_from("=II", rest)
    text = json.dumps({"pins": json.loads(rest[8 : 8 + size])["pins"]} | notes).encode()
    file.write_bytes(state + b"SNOT" + struct.pack("=II", 1, len(text)) + text + rest[8 + size + 8 * (version > 1) :])


def test_a_file_with_notes_of_version_1_loads_with_its_checkpoints(server_build):
    with slots.saved(server_build, "--no-gdn-replay") as file, connected(server_build, *slots.flags(file)) as client:
        with_notes(file)
        assert slots.resumes(client)
        assert client.again(slots.PROMPT[:296], [6]) == 0


def test_the_fingerprints_of_version_2_are_still_checked(server_build):
    """These are what a server of that version wrote for this model."""
    right = {"weights": "6983036431650132436", "settings": "4232606125400261765"}
    with slots.saved(server_build) as file, connected(server_build, *slots.flags(file)) as client:
        for key, words in (("weights", "other model weights"), ("settings", "RoPE settings")):
            with_notes(file, **right | {key: "1"})
            assert words in slots.act(client.server, "restore")
        with_notes(file, **right)
        assert slots.resumes(client)


def test_a_refused_nan_reaches_no_later_answer(server_build):
    """Without flash attention, a NaN in a free cell passes the mask."""
    with slots.saved(server_build, architecture="llama") as file:
        data = file.read_bytes()
        end = data.index(b"SNOT")
        file.write_bytes(data[: end - 400] + b"\xff" * 400 + data[end:])
        with connected(server_build, *slots.flags(file), architecture="llama") as client:
            assert "checksum of its state" in slots.act(client.server, "restore")
            assert client.again(text(280, 2), [5]) == 280


def test_a_split_copy_of_the_model_takes_the_file(server_build):
    with slots.saved(server_build) as file:
        first, *others = support.split(
            server_models.model(server_build, "qwen35", "target"), file.with_name("m"), tensors=20
        )
        with llama_server.serving(server_build, "-m", first, *llama_server.EXACT, *slots.flags(file)) as server:
            assert (len(others) > 0, slots.act(server, "restore")) == (True, "")


def test_a_save_keeps_the_permissions_and_the_link_of_its_file(server_build):
    with slots.saved(server_build) as file, connected(server_build, *slots.flags(file)) as client:
        real = file.rename(file.with_name("real"))
        real.chmod(0o600)
        file.symlink_to(real)
        client.ask(text(20, 2))
        before = real.read_bytes()
        assert slots.act(client.server, "save") == ""
        assert (file.is_symlink(), real.stat().st_mode & 0o777, real.read_bytes() != before) == (True, 0o600, True)
