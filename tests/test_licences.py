"""The notices of the libraries that a wheel bundles, from packages that are laid out as conda-forge's are."""

import json

import pytest
import support

from llamaroll._errors import LlamarollError

GPL = "    GNU GENERAL PUBLIC LICENSE\n    Version 3, 29 June 2007\nIts terms."
EXCEPTION = "GCC RUNTIME LIBRARY EXCEPTION\n\nVersion 3.1, 31 March 2009\nIts terms."
GCC = "GPL-3.0-only WITH GCC-exception-3.1"


@pytest.fixture
def install(tmp_path):
    def install(name, licence, library, text, recipe="url: https://example.invalid/{}.tar.gz"):
        folder = tmp_path / "packages" / name
        record = {"name": name, "version": "1", "license": licence, "fn": f"{name}.conda", "files": [f"lib/{library}"]}
        for path, content in {
            folder / "info/licenses/LICENSE": text,
            folder / "info/recipe/meta.yaml": recipe.format(name),
            tmp_path / f"conda-meta/{name}.json": json.dumps(record | {"extracted_package_dir": str(folder)}),
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    return install


@pytest.fixture
def notices(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "scripts")
    return lambda *names: __import__("licences").of_libraries(names, [tmp_path])


def test_each_bundled_library_gets_its_texts_and_its_source(install, notices):
    install("binutils", "GPL-3.0-only", "libbfd.so", GPL)
    install("libstdcxx", GCC, "libstdc++.so.6.0.36", EXCEPTION)
    install("libzlib", "Zlib", "libz.so.1.3", "The terms of zlib.")
    _, cxx, zlib = notices("libstdc++-llamaroll.so", "libz-0123abcd.so.1.3", "libz.1.dylib").split("==== ")
    assert [part in cxx for part in (GPL, EXCEPTION, "https://example.invalid/libstdcxx.tar.gz")] == [True] * 3
    assert "The terms of zlib." in zlib
    assert GPL not in zlib


@pytest.mark.parametrize(
    ("package", "complaint"),
    [
        (("MIT", "libother.so", "Terms."), "licence is unknown"),
        (("MIT", "libsome.so", ""), "no licence text"),
        (("MIT", "libsome.so", "Terms.", "source: ."), "names no source"),
        ((GCC, "libsome.so", EXCEPTION), "without the text of GPL-3.0"),
        ((GCC, "libsome.so", GPL), "without the text of GCC-exception-3.1"),
        (("LGPL-3.0-or-later", "libsome.so", GPL), "without the text of LGPL-3.0"),
    ],
)
def test_a_library_without_its_licence_fails_the_release(install, notices, package, complaint):
    install("some", *package)
    with pytest.raises(LlamarollError, match=complaint):
        notices("libsome-0123abcd.so.1")
