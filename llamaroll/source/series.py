"""Reads the patches/ folder: the series file, the patches, their variants for each base, and the planted faults."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll import _places
from llamaroll._errors import LlamarollError, unknown
from llamaroll.source import bases, patch
from llamaroll.source.patch import Patch

FORMAT = 1


@dataclass(frozen=True)
class Series:
    folder: Path
    patches: dict[str, Patch]
    """The patches in their order, each as its main file has it."""
    groups: dict[str, list[str]]
    """The names of the patches under each heading of the series file. Patches above the first heading have no group."""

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
        return _with_variant(self.patches[name], self.variant_path(name, base))

    def for_base(self, base: str) -> list[Patch]:
        return [self.get(name, base) for name, found in self.patches.items() if base in found.bases]

    def faults(self, base: str) -> list[Patch]:
        every = [patch.read(path) for path in sorted((self.folder / "faults").glob("*.patch"))]
        variants = self.folder / "faults" / base
        return [_with_variant(fault, variants / f"{fault.name}.patch") for fault in every if base in fault.bases]


def _with_variant(main: Patch, variant: Path) -> Patch:
    return replace(main, diff=patch.read(variant).diff) if variant.exists() else main


def name_on(line: str) -> str:
    """Returns the patch that a line of the series file names, or an empty string."""
    return line.partition("#")[0].strip().removesuffix(".patch")


def group_on(line: str) -> str:
    """Returns the group that a line of the series file opens, or an empty string."""
    found = re.match(r"\s*#\s*group:(.*)", line, re.IGNORECASE)
    return found[1].strip() if found else ""


def load() -> Series:
    """Reads the series, and checks that every entry has its file and that every file has its entry."""
    folder = _places.patches()
    path = folder / "series"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LlamarollError(f"cannot read {path} ({error}). Restore it, as UTF-8 text.") from None
    if (found := re.search(r"^# format: (\d+)", text, re.MULTILINE)) and int(found[1]) > FORMAT:
        raise LlamarollError(f"{path} has format {found[1]}, which is too new. Upgrade llamaroll.")
    patches: dict[str, Patch] = {}
    groups: dict[str, list[str]] = {}
    members: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        if group := group_on(line):
            if group in groups:
                raise LlamarollError(f"{path}, line {number}: the group {group} is listed twice. Rename or remove one.")
            members = groups[group] = []
        if not (name := name_on(line)):
            continue
        if name in patches:
            raise LlamarollError(f"{path}, line {number}: {name} is listed twice. Remove one.")
        if "/" in name or not (folder / f"{name}.patch").is_file():
            raise LlamarollError(f"{path}, line {number}: there is no {name}.patch. Add it, or remove the line.")
        patches[name] = patch.read(folder / f"{name}.patch")
        _check_trailers(patches[name])
        members.append(name)
    for file in sorted(folder.glob("**/*.patch")):
        base = file.parent.name
        if folder / "faults" in file.parents:
            continue
        if file.stem not in patches:
            raise LlamarollError(f"{file} is not in the series file. List it there, or delete it.")
        if file.parent != folder and base not in patches[file.stem].bases:
            raise LlamarollError(f"{file} is a variant for {base}, which is not among its Bases. Add it, or delete it.")
    return Series(folder, patches, groups)


def _check_trailers(entry: Patch) -> None:
    for key in ("Upstream-Status", "Bases"):
        if not re.search(rf"^{key}:", entry.message, re.MULTILINE | re.IGNORECASE):
            raise LlamarollError(f"{entry.name}.patch has no {key} trailer. Add one (see docs/patches.md).")
    pinned = bases.pinned()
    for version in entry.bases:
        if version not in pinned:
            raise unknown(f"base in {entry.name}.patch,", version, pinned)
