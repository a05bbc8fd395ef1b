"""Turns patches into commits. It uses no fuzz and no merge, and has no work tree that it could leave half changed."""

import email.utils
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from llamaroll._errors import LlamarollError
from llamaroll._process import CommandError
from llamaroll.source.git import TIME, Repo
from llamaroll.source.patch import Patch

NAME_TRAILER = "Patch-Name"
"""This trailer ties a commit to its file in patches/."""


class ConflictError(LlamarollError):
    """A patch does not apply."""


@dataclass(frozen=True)
class Applied:
    commit: str
    patches: list[Patch]
    conflicts: dict[str, str]
    """The place or the reason of the failure, for each patch that did not apply."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each patch that did."""

    def require_all(self) -> "Applied":
        if self.conflicts:
            name, where = next(iter(self.conflicts.items()))
            raise ConflictError(f"patch {name} conflicts: {where}. Mend it, or leave it out with --without {name}.")
        return self


def apply(repo: Repo, commit: str, patches: Iterable[Patch], *, time: str = TIME) -> Applied:
    """Commits each patch that applies on top of `commit`. A patch that needs a failed one fails too."""
    applied: list[Patch] = []
    conflicts: dict[str, str] = {}
    commits: dict[str, str] = {}
    with repo.scratch_index() as git:
        git("read-tree", commit)
        for patch in patches:
            if missing := [name for name in patch.trailer("Needs") if name in conflicts]:
                conflicts[patch.name] = f"it needs {missing[0]}"
            elif conflict := _apply_to_index(git, patch):
                conflicts[patch.name] = conflict
            else:
                name, address = email.utils.parseaddr(patch.author)
                commit = commits[patch.name] = git(
                    *("commit-tree", git("write-tree"), "-p", commit),
                    stdin=patch.with_trailer(NAME_TRAILER, [patch.name]).message,
                    GIT_AUTHOR_NAME=name or address,
                    GIT_AUTHOR_EMAIL=address,
                    GIT_AUTHOR_DATE=time,
                    GIT_COMMITTER_DATE=time,
                )
                applied.append(patch)
    return Applied(commit, applied, conflicts, commits)


def patch_of(git: Repo, commit: str) -> Patch:
    """Turns a commit back into a patch. A commit that never was a patch is named after its subject."""
    author, _, message = git.raw("log", "-1", "--format=%an <%ae>%n%B", commit).partition("\n")
    diff = git.raw("diff-tree", "--patch", "--binary", "--no-renames", "--no-commit-id", commit)
    if "GIT binary patch" not in diff:
        # Blob ids change with every earlier patch to the same file, and differ between bases.
        diff = re.sub(r"^index \w+\.\.\w+.*\n", "", diff, flags=re.MULTILINE)
    patch = Patch("", message.rstrip("\n") + "\n", diff, author)
    slug = "-".join(re.findall(r"[a-z0-9]+", patch.subject.lower())[:8]) or commit[:8]
    name = "-".join(patch.trailer(NAME_TRAILER)) or slug
    return replace(patch.with_trailer(NAME_TRAILER, None), name=name)


def _apply_to_index(git: Repo, patch: Patch) -> str | None:
    """Returns the file and hunk that stood in the way, if any did."""
    try:
        git("apply", "--cached", "--whitespace=nowarn", stdin=patch.diff)
    except CommandError as error:
        if failed := re.search(r"patch failed: (.*):(\d+)", error.output):
            of_file = patch.diff.partition(f"+++ b/{failed[1]}")[2]
            starts = re.findall(r"^@@ -(\d+)", of_file, re.MULTILINE)
            hunk = f"hunk {starts.index(failed[2]) + 1}" if failed[2] in starts else "the hunk"
            return f"{failed[1]}, {hunk} at line {failed[2]}"
        return error.output.strip().splitlines()[0].removeprefix("error: ")
    return None
