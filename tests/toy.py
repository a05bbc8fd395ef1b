"""A five-file stand-in for llama.cpp, for tests of fetching, patching and caching that must start from nothing.

It goes through the real index client, git, CMake and compiler. Whatever concerns rollback runs on the real library.
"""

import ctypes
import difflib
import hashlib
import io
import json
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

import support

MAIN = "src/llama.c"
LINES = [f"int line_{i}(void) {{ return {i}; }}\n" for i in range(40)]
FILES = {
    "CMakeLists.txt": (
        "cmake_minimum_required(VERSION 3.14)\nproject(toy C)\n"
        "set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)\n"
        "add_library(llama src/llama.c src/hidden.c)\n"
    ),
    "include/llama.h": "int line_0(void);\n",
    ".gitignore": "hidden.c\n",
    "src/hidden.c": "int hidden;\n",
    MAIN: "".join(LINES),
    ".git": "gitdir: ../../nowhere\n",
}


def changed(**values):
    """The main file, with line_N=text returning that text."""
    return "".join(
        line.replace(f"return {i};", f"return {values.get(f'line_{i}', i)};") for i, line in enumerate(LINES)
    )


def diff(before, after):
    hunks = difflib.unified_diff(before.splitlines(True), after.splitlines(True), f"a/{MAIN}", f"b/{MAIN}")
    return f"diff --git a/{MAIN} b/{MAIN}\n" + "".join(hunks)


def mail(subject, text, trailers="Bases: 1.0"):
    head = f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: llamaroll <patches@llamaroll.invalid>\n"
    return f"{head}Subject: [PATCH] {subject}\n\nA reason.\n\nUpstream-Status: Pending\n{trailers}\n---\n{text}"


@dataclass
class Project:
    root: Path

    def __post_init__(self):
        self.patches, self.vendor = self.root / "home/patches", self.root / "home/vendor/llama.cpp"
        self.cache, self.index = self.root / "cache", self.root / "index/llama-cpp-python"
        self.index.mkdir(parents=True)
        self.patches.mkdir(parents=True)
        self.env = {
            "LLAMAROLL_HOME": str(self.patches.parent),
            "LLAMAROLL_CACHE": str(self.cache),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.index.parent.as_uri(),
            "PIP_EXTRA_INDEX_URL": "",
            "PIP_FIND_LINKS": "",
        }
        self.sdist = self.release("1.0")
        self.pin({"1.0": self.sdist, "0.9": self.release("0.9", {MAIN: "// older\n" + FILES[MAIN]})})
        self.add("first", mail("first", diff(changed(), changed(line_5=105)), "Bases: 1.0 0.9"))
        self.add("second", mail("second", diff(changed(), changed(line_30=130))))
        self.add("older", mail("older", diff(changed(), changed(line_20=120)), "Bases: 0.9"))

    def release(self, version, files=None, members=()):
        path = self.index / f"llama_cpp_python-{version}.tar.gz"
        with tarfile.open(path, "w:gz") as archive:
            for name, text in (FILES | (files or {})).items():
                member = tarfile.TarInfo(f"llama_cpp_python-{version}/vendor/llama.cpp/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
            for member in members:
                archive.addfile(member, io.BytesIO(b""))
        links = "".join(f'<a href="{file.name}">{file.name}</a>' for file in self.index.glob("*.gz"))
        (self.index / "index.html").write_text(links)
        return path

    def pin(self, sdists):
        bases = [
            {"version": version, "commit": "c0ffee", "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
            for version, path in sdists.items()
        ]
        (self.patches / "bases.json").write_text(json.dumps({"format": 1, "default": "1.0", "bases": bases}))

    def add(self, name, text):
        (self.patches / f"{name}.patch").write_text(text)
        with (self.patches / "series").open("a") as series:
            series.write(f"{name}.patch\n")

    def run(self, *arguments, env=None, **options):
        return support.llamaroll(*arguments, env=self.env | (env or {}), **options)

    def error(self, *arguments, env=None, **options):
        return support.error(*arguments, env=self.env | (env or {}), **options)

    def build(self, *arguments):
        return support.report("build", *arguments, env=self.env)

    def values(self, *arguments):
        """What the patched lines return in a build."""
        library = ctypes.CDLL(str(next(Path(self.build(*arguments)["lib_dir"]).glob("libllama.*"))))
        return {i: value for i in range(len(LINES)) if (value := getattr(library, f"line_{i}")()) != i}

    def edit(self, old, new, commit=None, folder=None):
        path = (folder or self.vendor) / MAIN
        path.write_text(path.read_text().replace(f"return {old};", f"return {new};"))
        if commit:
            support.git(folder or self.vendor, "commit", "-qam", commit)
