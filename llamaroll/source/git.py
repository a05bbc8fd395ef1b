"""Runs git without the user's settings, so that the same input always gives the same objects."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll._process import CommandError, run

NAME, EMAIL = "llamaroll", "patches@llamaroll.invalid"
TIME = "946684800 +0000"


@dataclass(frozen=True)
class Repo:
    git_dir: Path
    work_tree: Path | None = None
    index: Path | None = None

    @classmethod
    def at(cls, folder: Path) -> "Repo":
        """Returns the repository of exactly this folder. git would otherwise fall back on one further up."""
        return cls(folder / ".git", folder)

    def environment(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        ignored = Path(env.pop("XDG_CONFIG_HOME", "") or "~/.config") / "git/ignore"
        # GIT_CONFIG_GLOBAL and GIT_CONFIG_COUNT would be plainer, but git before 2.32 ignores them.
        env |= {"HOME": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C", "GIT_EDITOR": "true"}
        settings = {"gc.auto": "0", "core.compression": "1", "core.attributesFile": os.devnull}
        # The files of a user's editor must not count as edits of the vendor tree.
        settings["core.excludesFile"] = os.path.expanduser(ignored)  # noqa: PTH111 (Path raises if there is no home)
        pairs = (f"{key}={value}".replace("'", r"'\''") for key, value in settings.items())
        env["GIT_CONFIG_PARAMETERS"] = " ".join(f"'{pair}'" for pair in pairs)
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": NAME, f"GIT_{role}_EMAIL": EMAIL, f"GIT_{role}_DATE": TIME}
        places = {"GIT_DIR": self.git_dir, "GIT_WORK_TREE": self.work_tree, "GIT_INDEX_FILE": self.index}
        return env | {name: str(path) for name, path in places.items() if path}

    def raw(self, *arguments: str | Path, stdin: str | None = None, **env: str) -> str:
        cwd = self.work_tree or self.git_dir.parent
        return run("git", *arguments, stdin=stdin, cwd=cwd, env=self.environment() | env)

    def __call__(self, *arguments: str | Path, stdin: str | None = None, **env: str) -> str:
        return self.raw(*arguments, stdin=stdin, **env).strip()

    def ask(self, *arguments: str) -> str | None:
        """Returns the output of a query, or None if git fails, as it does when there is nothing to tell."""
        try:
            return self(*arguments)
        except CommandError:
            return None

    def text(self, commit: str, file: str) -> str:
        """A file that does not exist is empty."""
        try:
            return self.raw("cat-file", "blob", f"{commit}:{file}")
        except CommandError:
            return ""

    def tree(self, revision: str) -> str:
        return self("rev-parse", f"{revision}^{{tree}}")

    @contextmanager
    def scratch_index(self) -> Iterator["Repo"]:
        with tempfile.TemporaryDirectory() as folder:
            yield replace(self, index=Path(folder) / "index")


@dataclass(frozen=True)
class Tree:
    """A source tree, and a repository that holds its objects."""

    repo: Repo
    id: str

    def mirror(self, folder: Path, index: Path) -> None:
        """Makes `folder` equal to this tree. Unchanged files keep their times, so their object files are reused.

        The caller holds the folder's lock.
        """
        folder.mkdir(parents=True, exist_ok=True)
        index.with_name(index.name + ".lock").unlink(missing_ok=True)
        git = Repo(self.repo.git_dir, folder, index)
        # In a cache that was copied or restored, every file has a new inode, which git would take for a change.
        git.ask("update-index", "-q", "--refresh")
        git("read-tree", "--reset", "-u", self.id)
        git("clean", "-ffdxq")
