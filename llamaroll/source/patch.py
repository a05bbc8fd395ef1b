"""Reads and writes a patch, which is a mail with a reason, trailers and a diff. See docs/patches.md."""

import email
import email.policy
import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.source import git

AUTHOR = f"{git.NAME} <{git.EMAIL}>"
_MAIL_START = re.compile(r"^From [0-9a-f]{40} Mon Sep 17 00:00:00 2001[ \t]*\n", re.MULTILINE)
_DIFF_START = re.compile(r"^(diff --git |diff -|--- \S.*\n\+\+\+ )", re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    name: str
    message: str
    """The subject, the reason and the trailers, as in a commit message."""
    diff: str
    author: str = AUTHOR

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def sha256(self) -> str:
        """The digest of the rendered patch. For a patch of the series, that is the digest of its file."""
        return hashlib.sha256(self.render().encode(errors="surrogateescape")).hexdigest()

    def trailer(self, key: str) -> list[str]:
        return self.line(key).replace(",", " ").split()

    def line(self, key: str) -> str:
        """Returns a trailer as it is written."""
        return " ".join(re.findall(rf"^{key}:(.*)$", self.message, re.MULTILINE | re.IGNORECASE)).strip()

    def with_trailer(self, key: str, words: list[str] | None) -> "Patch":
        """Returns a copy in which the trailer has these words. None removes the trailer."""
        line = "" if words is None else " ".join([f"{key}:", *words]) + "\n"
        message, found = re.subn(rf"^{key}:.*\n", lambda _: line, self.message, flags=re.MULTILINE | re.IGNORECASE)
        if not found and line:
            has_trailers = re.search(r"\n\n([\w-]+:.*\n)+\Z", message)
            message += line if has_trailers else "\n" + line
        return replace(self, message=message.rstrip("\n") + "\n")

    @property
    def bases(self) -> list[str]:
        return self.trailer("Bases")

    def render(self) -> str:
        body = self.message.partition("\n")[2].lstrip("\n")
        head = f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: {self.author}\nSubject: [PATCH] {self.subject}\n"
        return f"{head}\n{body}---\n{self.diff}"


def parts(diff: str) -> dict[str, str]:
    """Splits a diff of git's by the files that it changes."""
    found = re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE)
    return {part.partition("\n")[0].rpartition(" b/")[2]: part for part in found if part}


def read(path: Path) -> Patch:
    """Reads a file that holds one patch."""
    patches = read_all(path)
    if len(patches) != 1:
        raise LlamarollError(f"{path} holds {len(patches)} patches. Give each its own file.")
    return patches[0]


def read_all(path: Path) -> list[Patch]:
    """Reads a plain diff, a mail, or the several mails of a pull request, however an editor or a shell saved them."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LlamarollError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = data.decode("utf-16", "replace") if utf16 else data.decode("utf-8-sig", "surrogateescape")
    # git never ends its own lines with CR, so a CR on the first means that every line was given one.
    if text.partition("\n")[0].endswith("\r"):
        text = text.replace("\r\n", "\n")
    text += "" if text.endswith("\n") else "\n"
    mails = [part for part in _MAIL_START.split(text) if part.strip()]
    names = [path.stem] if len(mails) == 1 else [f"{path.stem}-{i + 1}" for i in range(len(mails))]
    return [_parse(name, mail) for name, mail in zip(names, mails, strict=True)]


def _parse(name: str, text: str) -> Patch:
    start = found.start() if (found := _DIFF_START.search(text)) else len(text)
    head, _, body = re.sub(r"[ \t]+$", "", text[:start], flags=re.MULTILINE).partition("\n\n")
    headers = email.message_from_string(head, policy=email.policy.default)
    if not headers["Subject"]:
        return Patch(name, f"{name}\n", text[start:])
    subject = re.sub(r"^\[PATCH[^]]*\]\s*", "", str(headers["Subject"]))
    body = re.split(r"^---$", body, flags=re.MULTILINE)[0]
    author = found[1] if (found := re.search(r"^From: (.*<.*>)$", head, re.MULTILINE)) else AUTHOR
    return Patch(name, f"{subject}\n\n{body}".rstrip("\n") + "\n", text[start:], author)
