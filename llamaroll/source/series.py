"""Reads the patches/ folder: the series file, the patches, their variants for each base, and the planted faults."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from llamaroll import _places
from llamaroll._errors import LlamarollError, unknown
from llamaroll.source import bases, feature, patch
from llamaroll.source.patch import Patch

FORMAT = 2


@dataclass(frozen=True)
class Series:
    folder: Path
    patches: dict[str, Patch]
    """The patches in their order, each as its main file has it."""
    groups: dict[str, list[str]]
    """The names of the patches under each heading of the series file. Patches above the first heading have no group."""
    paths: dict[str, Path]
    """The main file of each patch."""

    def group_of(self, name: str) -> str | None:
        return next((group for group, names in self.groups.items() if name in names), None)

    def after(self, group: str) -> list[str]:
        """Returns the names of the patches in the groups that follow this one."""
        if not self.groups:
            raise LlamarollError(f"{self.folder / 'series'} has no groups. Add `# group: NAME` lines to it.")
        if group not in self.groups:
            raise unknown("group", group, self.groups)
        return [name for names in list(self.groups.values())[list(self.groups).index(group) + 1 :] for name in names]

    def variant_path(self, name: str, base: str) -> Path:
        return self.folder / base / f"{name}.patch"

    def get(self, name: str, base: str) -> Patch:
        """Returns a patch for one base. It has the main file's message, and the diff of the base's variant, if any."""
        if name not in self.patches:
            raise unknown("patch", name, self.patches)
        main = self.patches[name]
        if not (variant := self.variant_path(name, base)).exists():
            return main
        return replace(main, diff=_read(variant, self.paths[name]).diff)

    def for_base(self, base: str) -> list[Patch]:
        return [self.get(name, base) for name, found in self.patches.items() if base in found.bases]

    def faults(self, base: str) -> list[Patch]:
        every = [patch.read(path) for path in sorted((self.folder / "faults").glob("*.patch"))]
        variants = {path.stem: patch.read(path) for path in (self.folder / "faults" / base).glob("*.patch")}
        return [replace(fault, diff=variants.get(fault.name, fault).diff) for fault in every if base in fault.bases]


def _read(path: Path, main: Path) -> Patch:
    """Reads a patch's main file or a variant, with the files of its feature if it is one."""
    found = patch.read(path)
    return replace(found, diff=feature.whole(found.diff, main.parent)) if is_feature(main) else found


def is_feature(main: Path) -> bool:
    return main.name == feature.HOOKS and not (main.parent / "series").exists()


def path_on(line: str) -> str:
    """Returns the file that a line of the series file names, or an empty string."""
    found = line.partition("#")[0].strip().replace("\\", "/").removesuffix(".patch")
    return found and f"{found}.patch"


def name_of(path: str) -> str:
    """A patch has the name of its file, and a feature that of its folders, as in replay-cuda."""
    file = PurePosixPath(path)
    return "-".join(file.parent.parts) if file.name == feature.HOOKS and file.parent.parts else file.stem


def group_on(line: str) -> str:
    """Returns the group that a line of the series file opens, or an empty string."""
    found = re.match(r"\s*#\s*group:(.*)", line, re.IGNORECASE)
    return found[1].strip() if found else ""


def load() -> Series:
    """Reads the series, and checks that every entry has its file and that every file has its entry."""
    found = read(_places.patches())
    for entry in found.patches.values():
        _check_trailers(entry)
    for file in sorted(set(found.folder.glob("**/*.patch")) - set(found.paths.values())):
        base = file.parent.relative_to(found.folder).as_posix()
        if {"faults", "files"} & set(base.split("/")):
            continue
        if file.stem not in found.patches or not re.fullmatch(r"\d[\w.]*", base):
            raise LlamarollError(f"{file} is not in the series file. List it there, or delete it.")
        if base not in found.patches[file.stem].bases:
            raise LlamarollError(f"{file} is a variant for {base}, which is not among its Bases. Add it, or delete it.")
    return found


def read(folder: Path) -> Series:
    path = folder / "series"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LlamarollError(f"cannot read {path} ({error}). Restore it, as UTF-8 text.") from None
    if (version := re.search(r"^# format: (\d+)", text, re.MULTILINE)) and int(version[1]) > FORMAT:
        raise LlamarollError(f"{path} has format {version[1]}, which is too new. Upgrade llamaroll.")
    found = Series(folder, {}, {}, {})
    members: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        if group := group_on(line):
            if group in found.groups:
                raise LlamarollError(f"{path}, line {number}: the group {group} is listed twice. Rename or remove one.")
            members = found.groups[group] = []
        if not (file := path_on(line)):
            continue
        if (name := name_of(file)) in found.patches:
            raise LlamarollError(f"{path}, line {number}: {name} is listed twice. Remove one.")
        if file.startswith("/") or ".." in file.split("/") or not (main := folder / file).is_file():
            raise LlamarollError(f"{path}, line {number}: there is no {file} in {folder}. Add it, or remove the line.")
        found.patches[name], found.paths[name] = replace(_read(main, main), name=name), main
        members.append(name)
    return found


def _check_trailers(entry: Patch) -> None:
    for key in ("Upstream-Status", "Bases"):
        if not re.search(rf"^{key}:", entry.message, re.MULTILINE | re.IGNORECASE):
            raise LlamarollError(f"{entry.name}.patch has no {key} trailer. Add one (see docs/patches.md).")
    pinned = bases.pinned()
    for version in entry.bases:
        if version not in pinned:
            raise unknown(f"base in {entry.name}.patch,", version, pinned)
