"""The files of llama-server's disk cache, driven by disk_files.cpp."""

import hashlib
import struct
import subprocess
from pathlib import Path

import pytest

from llamaroll.build.options import compiler
from llamaroll.source import recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    recipe.choose().tree().mirror(folder / "source", folder / "index")
    return folder / "source"


def run(source, folder, job, *flags):
    files = [Path(__file__).with_name("disk_files.cpp"), "vendor/hash/hash.cpp", "sha256.o"]
    files += [f"tools/server/server-disk-{name}.cpp" for name in ("file", "store", "tree")]
    subprocess.run(
        [*compiler("CC"), "-O2", "-Ivendor/hash", "-c", "vendor/hash/sha256/sha256.c"], cwd=source, check=True
    )
    command = [*compiler("CXX"), "-std=c++17", "-Itools/server", "-Ivendor", *flags, *files]
    subprocess.run(command, cwd=source, check=True)
    return [float(word) for word in subprocess.check_output([source / "a.out", job, folder], text=True).split()]


def test_the_reader_survives_damage_under_the_sanitizers(source, tmp_path):
    refused, whole = run(source, tmp_path, "fuzz", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert min(refused, whole) > 10_000


def test_a_search_opens_hardly_more_files_among_ten_times_as_many(source, tmp_path):
    time_few, few, time_many, many = run(source, tmp_path, "time", "-O1")
    print(f"a search takes {time_few:.0f} us among 1,000 prompts, and {time_many:.0f} us among 10,000")
    assert few <= many < 1.2 * few


def test_version_2_is_as_the_docs_say(source, tmp_path):
    run(source, tmp_path, "show")
    name = hashlib.sha256(hashlib.sha256(b"key").digest() + struct.pack("<q", 5)).digest()
    for kind, bit, first, symbols in (("cells", 0, 0, (5, 6)), ("state", 1, 1, (6,))):
        own = bytes([name[0] ^ bit]) + name[1:]
        data = (tmp_path / "prompt-cache" / own[:1].hex() / f"{own[:16].hex()}-1.{kind}").read_bytes()
        fields = struct.unpack(f"<4sI32siiQ3Q8x8sQQii{len(symbols)}q8x3s", data)
        parent = name[:8] if bit else bytes(8)
        assert fields == (b"LPDC", 2, own, first, 2, 0, 3, 0, 0, parent, 0, 0, 0, 2 * bit, *symbols, bytes([1, 2, 3]))
