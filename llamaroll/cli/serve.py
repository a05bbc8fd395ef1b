"""The serve command."""

import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.cli import advice, server_settings
from llamaroll.cli.common import chooses_library
from llamaroll.cli.run import start
from llamaroll.models import header

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_DOWNLOAD_FLAGS = {"-hff": 1, "--hf-file": 1, "-hft": 1, "--hf-token": 1, "--offline": 0}
"""llama-server's flags that bear on a download, and how many values each takes."""


def _download(build: Build, repository: str, flags: tuple[str, ...]) -> Path:
    """llama.cpp fetches the file, so that the server finds it in its cache. Only its log gives the path."""
    own = [word for i, flag in enumerate(flags) for word in flags[i : i + 1 + _DOWNLOAD_FLAGS.get(flag, -1)]]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        command = [f"{build.bin_dir}/llama-tokenize", "-hf", repository, *own]
        command += ["-p", " ", "--ids", "-v", "--log-file", str(log)]
        errors = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace", check=False).stderr
        text = log.read_text(errors="replace") if log.exists() else ""
    if found := re.search(r"loaded meta data with .* tensors from (.*) \(version ", text):
        return Path(found[1])
    cause = "; ".join(re.findall(r"^(?:\S+ E |error: )(.*)", errors, re.MULTILINE)[:2])
    raise LlamarollError(
        f"{repository} is no file, and cannot be downloaded ({cause}). Check the name and the network."
    )


@click.command(context_settings={"allow_interspersed_args": False})
@chooses_library(foreign=False)
@click.argument("model")
@click.argument("flags", metavar="[LLAMA-SERVER'S FLAGS]...", nargs=-1)
def serve(choice: Choice, model: str, flags: tuple[str, ...]) -> None:
    """Start llama-server on MODEL, with the flags that `doctor` would advise.

    MODEL is a GGUF, or USER/REPOSITORY[:QUANT] on Hugging Face. llamaroll's own options go before it.
    """
    path = Path(model).expanduser()
    is_remote = bool(_REPOSITORY.fullmatch(model)) and not (path.exists() or model.lower().endswith(".gguf"))
    if not is_remote:
        header.architecture_of(path)
    programs = (*TOOLS, *["llama-tokenize"] * is_remote)
    choice, given = with_gpu(choice, programs), server_settings.given(flags)
    if "rpc" not in given:  # Only the quick build has RPC without being asked.
        choice = choice.or_better(programs)
    build = choice.build(programs)
    path = _download(build, model, flags) if is_remote else header.files_of(path)[0]
    words = ["-hf", model] if is_remote else ["-m", str(path)]
    if "threads" not in given:
        words += ["-t", str(_cpus.threads())]  # llama.cpp's own count ignores a container's quota.
    if not build.base and "cors-origins" not in given:  # A tree that lacks the flag ignores its variable.
        os.environ["LLAMA_ARG_CORS_ORIGINS"] = advice.OWN_ORIGIN
    if build.lacks_ui and not given.keys() & {"path", "static-path"}:
        os.environ["LLAMA_ARG_STATIC_PATH"] = str(Path(__file__).with_name("chat"))
    drafts = advice.drafts(choice, build, path, given)
    words += [*advice.origin_flags(build, given), *drafts.flags]
    for note in drafts.notes():
        click.echo(note, err=True)
    click.echo(shlex.join(["llama-server", *words]) + " ..." * bool(flags), err=True)  # The flags may hold a key.
    start(build, ("llama-server", *words, *flags))
