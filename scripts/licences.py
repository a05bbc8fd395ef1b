"""Collects the licences of what a release bundles, from llama.cpp's tree and from the toolchain's packages."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.source import recipe

_HEADINGS = {
    "GPL-3.0": r"\s*GNU GENERAL PUBLIC LICENSE\s+Version 3,",
    "GCC-exception-3.1": r"\s*GCC RUNTIME LIBRARY EXCEPTION\s+Version 3\.1,",
}
"""How these texts begin. GCC's packages lack the GPL's, so another package of the toolchain supplies it."""
_PREFACE = """These libraries were built by conda-forge. llamaroll's scripts/release.py has changed their names, their
search paths, the versions and bindings of libstdc++'s symbols, and the name of OpenSSL's configuration file."""


def vendored() -> Iterator[str]:
    """Some libraries in llama.cpp's tree have a file for their licence, and the others end or begin with it."""
    tree = recipe.choose(edits=False).tree()
    for path in tree.repo("ls-tree", "-r", "--name-only", tree.id, "vendor", "licenses").splitlines():
        text = tree.repo("show", f"{tree.id}:{path}")
        if "LICENSE" in path:
            yield f"==== {path}\n\n{text}"
        elif found := re.findall(r"/\*(?:(?!\*/).)*?(?:Permission is hereby|public domain).*?\*/", text, re.S | re.I):
            yield f"==== {path}\n\n{max(found, key=len)}"


def _stem(name: str) -> str:
    """Bundling adds a digest or our name to a library's own."""
    return re.sub(r"(-[0-9a-f]{8}|-llamaroll)*\..*", "", name)


@dataclass(frozen=True)
class _Package:
    prefix: Path
    record: dict[str, Any]

    def __str__(self) -> str:
        return "{name} {version} ({license})".format_map({"license": "no licence"} | self.record)

    def has(self, library: str) -> bool:
        paths = (self.prefix / file for file in self.record["files"] if Path(file).parent.name == "lib")
        return any(_stem(path.name) == _stem(library) and not path.is_symlink() for path in paths)

    def _read(self, *patterns: str) -> list[str]:
        paths = (path for each in patterns for path in Path(self.record["extracted_package_dir"]).glob(each))
        return [path.read_text(errors="replace") for path in sorted(paths) if path.is_file()]

    def texts(self) -> list[str]:
        return [text for text in self._read("info/licenses/**/*", "share/licenses/**/*") if text.strip()]

    def notice(self, toolchain: list["_Package"]) -> str:
        """Returns the package's name, where its source is, and the full text of each of its licences."""
        texts = self.texts()
        for name in re.findall(r"\b(?:\w?GPL-[\d.]+|[\w-]+-exception[\w.-]*)", self.record.get("license", "")):
            offered = (text for package in (self, *toolchain) for text in package.texts())
            if not (text := next((each for each in offered if re.match(_HEADINGS.get(name, "(?!)"), each)), None)):
                raise LlamarollError(f"the wheel would bundle {self} without the text of {name}. Add its heading.")
            texts.append(text)
        if not texts:
            raise LlamarollError(f"the wheel would bundle {self}, which has no licence text. Build without it.")
        recipes = "".join(self._read("info/recipe/meta.yaml", "info/recipe/rendered_recipe.yaml"))
        if not (source := re.search(r"https?://\S+\.(tar\.\w+|tgz|zip)\b", recipes)):
            raise LlamarollError(f"the wheel would bundle {self}, whose recipe names no source. Build without it.")
        origin = f"Source: {source[0]}\nBuild scripts and patches: info/recipe in conda-forge's {self.record['fn']}"
        return "\n\n".join([f"==== {self}", origin, *dict.fromkeys(texts)])


def of_libraries(names: Iterable[str], prefixes: list[Path]) -> str:
    """Returns the notices for these files of libraries. Each must come from a package in one of the `prefixes`."""
    records = [(prefix, path) for prefix in prefixes for path in sorted(prefix.glob("conda-meta/*.json"))]
    packages = [_Package(prefix, json.loads(path.read_text())) for prefix, path in records]
    notices = [_PREFACE]
    for name in sorted(names):
        if not (owners := [package for package in packages if package.has(name)]):
            raise LlamarollError(
                f"the wheel would bundle {name}, whose licence is unknown. Add its package to the toolchain."
            )
        notices += [package.notice(packages) for package in owners]
    return "\n\n".join(dict.fromkeys(notices))
