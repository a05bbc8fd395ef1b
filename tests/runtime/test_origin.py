"""A saved sequence opens only with the model that computed it."""

import os
import shutil
import time

import numpy as np
import pytest
import support

import llamaroll
from llamaroll.checks.server import origin
from llamaroll.harness import server_models

TEXT = range(10, 19)


@pytest.fixture
def model(patched, tmp_path, monkeypatch):
    """At 30 MB, it is too large for samples to cover it, and its identity is remembered."""
    path = server_models.model(patched, "llama", "target", {"feed_forward_length": 20_000})
    monkeypatch.setattr("llamaroll.runtime.memory.origin._places", type("", (), {"cache": lambda: tmp_path}))
    return shutil.copy(path, tmp_path / "model.gguf")


def save(model, path):
    sequence = model.context().sequence()
    logits = sequence.extend(TEXT)
    sequence.save(path)
    return logits


def opens(model, path):
    with llamaroll.load(model) as loaded:
        try:
            return loaded.context().load(path).tokens == list(TEXT)
        except llamaroll.SavedSequenceError as error:
            assert "another model" in str(error)
            return False


@pytest.mark.parametrize("identity", [True, False], ids=["identity", "older-library"])
def test_one_row_of_the_weights_counts_even_if_the_file_keeps_its_time(library, model, tmp_path, monkeypatch, identity):
    monkeypatch.setattr(
        library, "has", lambda name, has=library.has: has(name) and (identity or "identity" not in name)
    )
    time.sleep(0.05)
    with llamaroll.load(model) as loaded:
        save(loaded, tmp_path / "saved")
        samples = loaded._weights.origin.samples
    before = model.stat()
    for row in range(0, 1000, 50):  # It goes on until the samples have missed one.
        origin.flip(model, "blk.0.ffn_up.weight", row)
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
        with llamaroll.load(model) as loaded:
            if loaded._weights.origin.samples == samples:
                break
        origin.flip(model, "blk.0.ffn_up.weight", row)
    assert not opens(model, tmp_path / "saved")
    origin.flip(model, "blk.0.ffn_up.weight", row)
    assert opens(model, tmp_path / "saved")


def test_a_second_load_does_not_read_the_weights_and_a_damaged_memo_is_ignored(library, model, tmp_path):
    def bytes_read():
        return int(next(line for line in open("/proc/self/io") if line.startswith("rchar")).split()[1])  # noqa: PTH123

    def identity():
        with llamaroll.load(model) as loaded:
            return loaded._weights.origin.proof()

    time.sleep(0.05)
    found = []
    for damage in (False, False, True):
        for memo in (tmp_path / "identities").glob("*") if damage else ():
            memo.write_text("0" + memo.read_text())
        start = bytes_read()
        found.append((identity(), bytes_read() - start))
    assert found[0][0] == found[1][0] == found[2][0]
    assert found[1][1] < min(found[0][1], found[2][1]) - 0.9 * model.stat().st_size


def test_a_name_and_a_chat_template_do_not_count(library, model, tmp_path):
    with llamaroll.load(model) as loaded:
        save(loaded, tmp_path / "saved")
    origin.rewrite(model, {"general.name": "other", "tokenizer.chat_template": "chatml"})
    assert opens(model, tmp_path / "saved")


def test_a_model_keeps_its_identity_when_replaced_and_loses_it_when_written_to(library, model, tmp_path):
    os.link(model, old := tmp_path / "old.gguf")
    origin.flip(new := shutil.copy(model, tmp_path / "new.gguf"), "token_embd.weight", TEXT[0])
    with llamaroll.load(model) as loaded:
        new.replace(model)
        save(loaded, tmp_path / "saved")
        assert (opens(old, tmp_path / "saved"), opens(model, tmp_path / "saved")) == (True, False)
        old.touch()
        save(loaded, tmp_path / "saved")
        before = old.stat()
        time.sleep(0.05)
        origin.flip(old, "token_embd.weight", TEXT[0])
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(llamaroll.SavedSequenceError, match="has changed since it was loaded"):
            save(loaded, tmp_path / "saved")


def test_a_library_that_cannot_check_the_origin_decodes_the_tokens_again(library, model, tmp_path, monkeypatch):
    with llamaroll.load(model) as loaded:
        logits = save(loaded, tmp_path / "saved")
    monkeypatch.setattr(library, "has", lambda name, has=library.has: has(name) and "identity" not in name)
    with llamaroll.load(model) as loaded:
        sequence = loaded.context().load(tmp_path / "saved")
        assert sequence._inner.state().agreed == 0
        np.testing.assert_allclose(sequence.logits, logits, atol=1e-4)


FORKS = """
import llamaroll, os, sys
model = llamaroll.load(sys.argv[1], threads=1, build=sys.argv[3])
if not os.fork():
    model.context().sequence().save(sys.argv[2])
    model.close()
    os._exit(0)
os.wait()
model.context().load(sys.argv[2])
"""


def test_a_process_that_forks_while_the_weights_are_hashed_can_save(library, model, tmp_path):
    support.python("-c", FORKS, model, tmp_path / "saved", library.build.folder, timeout=60)
