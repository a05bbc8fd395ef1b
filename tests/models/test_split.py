"""Models that are split over several files, and downloads."""

import hashlib
import http.server

import numpy as np
import pytest
import support

import llamaroll
from llamaroll.models import header

COMMIT = "c" * 40


@pytest.fixture
def parts(tmp_path):
    return support.split(support.tiny_model("qwen35"), tmp_path / "model.gguf", tensors=20)


def as_in_the_hubs_cache(parts):
    for part in parts:
        part.symlink_to(part.rename(part.with_name(hashlib.sha256(part.read_bytes()).hexdigest())).name)


def test_any_name_of_a_split_model_finds_its_files(parts, tmp_path):
    as_in_the_hubs_cache(parts)
    (tmp_path / "current.gguf").symlink_to(parts[0])
    assert len(parts) > 2
    for name in (parts[0], parts[-1], tmp_path / "current.gguf"):
        assert (header.files_of(name), header.architecture_of(name)) == (parts, "qwen35")


def test_a_whole_model_may_have_the_name_of_a_part(tmp_path):
    (path := tmp_path / "merged-00001-of-00002.gguf").write_bytes(support.tiny_model("qwen35").read_bytes())
    assert header.files_of(path) == [path]


def test_a_missing_part_is_named_before_anything_is_built(parts):
    parts[1].unlink()
    with pytest.raises(llamaroll.LlamarollError, match=f"{parts[1].name} is missing"):
        header.architecture_of(parts[0])


@pytest.mark.slow
def test_check_and_repro_take_a_split_model_from_the_hubs_cache(parts, tmp_path):
    as_in_the_hubs_cache(parts)
    done = support.llamaroll("repro", "fork-pending", "--model", parts[0], "--out", tmp_path / "repro")
    assert "It reproduces the failure" in done.stdout


def test_the_identity_covers_every_part_and_older_files_still_load(library, parts, tmp_path):
    def reopened(name):
        with llamaroll.load(parts[-1]) as model:
            return model.context().load(tmp_path / name).logits

    with llamaroll.load(parts[0]) as model:
        sequence = model.context().sequence()
        logits = sequence.extend(range(9))
        sequence.save(tmp_path / "new")
    first = parts[0].read_bytes()  # The earliest files hold a hash of the first part alone.
    old = hashlib.sha256(len(first).to_bytes(8, "little") + first).digest()
    body = b"llamaseq" + (2).to_bytes(4, "little") + old + (tmp_path / "new").read_bytes()[44:-32]
    (tmp_path / "old").write_bytes(body + hashlib.sha256(body).digest())
    for name in ("new", "old"):
        np.testing.assert_allclose(reopened(name), logits, atol=1e-4)
    parts[-1].write_bytes(parts[-1].read_bytes()[:-64] + bytes(range(64)))
    with pytest.raises(llamaroll.SavedSequenceError, match="another model"):
        reopened("new")


DOWNLOADS = """
import sys, llamaroll
for repository, revision in [("a/open", "v1"), ("a/open", "v2"), ("a/gated", None)]:
    try:
        with llamaroll.load(repository, sys.argv[1], revision=revision) as model:
            print(model.vocabulary_size)
    except llamaroll.LlamarollError as error:
        print(error)
"""


@pytest.mark.slow
def test_downloads_take_every_part_of_one_revision(patched, parts, tmp_path):
    asked = set()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, repository, kind, revision, _, name = ["", "", "", "", *self.path.split("/")]
            error = "GatedRepo" if repository == "gated" else "" if revision in ("v1", COMMIT) else "RevisionNotFound"
            data = b"" if error or kind != "resolve" else (tmp_path / name).read_bytes()
            asked.update([(name, revision)] if data else [])
            self.send_response(403 if error == "GatedRepo" else 200 if data else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            for key, value in ({"X-Error-Code": error} if error else headers).items():
                self.send_header(key, value)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with support.serving(Hub) as address:
        env = {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": ""}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        loaded, unknown, gated = support.python("-c", DOWNLOADS, f"q8/{parts[0].name}", env=env).stdout.splitlines()
    assert loaded == "128"
    assert asked == {(parts[0].name, "v1"), *((part.name, COMMIT) for part in parts[1:])}
    assert "has no revision v2" in unknown
    assert "is gated" in gated


def test_a_revision_needs_a_repository():
    with pytest.raises(llamaroll.ArgumentError, match="revision"):
        llamaroll.load(support.tiny_model("qwen35"), revision="main")
