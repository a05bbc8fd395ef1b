"""A feature keeps its own source as plain files. They become a part of its diff when it is read."""

from pathlib import Path

from llamaroll.source import patch

HOOKS = "hooks.patch"
"""The patch of a feature's folder. It has only the changes to files that were there before."""
_NEW = "new file mode 100644\n"
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def files_in(folder: Path) -> dict[str, Path]:
    """Returns a feature's files by their paths in llama.cpp. What editors leave beside them does not count."""
    found = (path for path in (folder / "files").rglob("*") if path.is_file())
    return {
        path.relative_to(folder / "files").as_posix(): path
        for path in found
        if not path.name.startswith((".", "#")) and not path.name.endswith("~")
    }


def whole(hooks: str, folder: Path) -> str:
    """Returns the hooks with a part for each of the feature's files that they do not make themselves."""
    texts = {name: path.read_bytes().decode(errors="surrogateescape") for name, path in files_in(folder).items()}
    parts = {name: _creating(name, text) for name, text in texts.items()} | patch.parts(hooks)
    return "".join(parts[name] for name in sorted(parts))


def created_by(diff: str) -> dict[str, str]:
    """Returns the text of each plain file that a diff makes."""
    found = {}
    for name, part in patch.parts(diff).items():
        lines = part.partition(" @@\n")[2].replace(_NO_NEWLINE, "")
        text = lines[1:].replace("\n+", "\n")
        if part == _creating(name, text):
            found[name] = text
    return found


def hooks_of(diff: str, files: dict[str, str]) -> str:
    """Returns a diff without the parts that make exactly these files."""
    created = created_by(diff)
    return "".join(
        part for name, part in patch.parts(diff).items() if name not in files or created.get(name) != files[name]
    )


def _creating(name: str, text: str) -> str:
    head = f"diff --git a/{name} b/{name}\n{_NEW}"
    lines = text.removesuffix("\n").split("\n")
    count = f",{len(lines)}" if len(lines) > 1 else ""
    body = "\n".join(f"+{line}" for line in lines) + ("\n" if text.endswith("\n") else _NO_NEWLINE)
    return f"{head}--- /dev/null\n+++ b/{name}\n@@ -0,0 +1{count} @@\n{body}" if text else head
