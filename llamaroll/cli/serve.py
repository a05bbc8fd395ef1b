"""The serve command."""

import os
import re
import shlex
import subprocess
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.checks.driver import diagnosis
from llamaroll.cli.common import chooses_library
from llamaroll.cli.fitting import within_memory
from llamaroll.cli.run import start
from llamaroll.harness import pool, tested
from llamaroll.models import header
from llamaroll.report import doctor

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_DOWNLOAD_FLAGS = {"-hff": 1, "--hf-file": 1, "-hft": 1, "--hf-token": 1, "--offline": 0}
"""llama-server's flags that bear on a download, and how many values each takes."""
_DRAFT_FLAGS = re.compile(
    r"--(spec-|draft|(no-)?gdn-replay|rs-window|model-draft|hf-repo-draft|embedding|rerank)|-(md|hfd|hfrd)$"
    r"|LLAMA_ARG_(SPEC_|DRAFT|GDN_REPLAY|RS_WINDOW|MODEL_DRAFT|EMBEDDING|RERANK)"
)
"""With one of these flags or variables, the user has decided about drafts and rollback."""
_GPU_FLAGS = re.compile(
    r"--((n-)?gpu-layers|device|override-tensor|(n-)?cpu-(moe|ffn)|no-kv-offload|split-mode|flash-attn|cache-type|no-same-bits)"
    r"|-(ngl|dev|ot|n?cmoe|ncffn|nkvo|sm|fa|ctk|ctv)$"
    r"|LLAMA_ARG_(N_GPU_LAYERS|DEVICE|OVERRIDE_TENSOR|(N_)?CPU_(MOE|FFN)|KV_OFFLOAD|SPLIT_MODE|FLASH_ATTN|CACHE_TYPE|SAME_BITS)"
)
"""With one of these, an MTP head's drafts may change the text after all."""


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


def _advice(choice: Choice, build: Build, path: Path, given: tuple[str, ...]) -> list[str]:
    """`given` has the user's flags and variables."""
    if any(map(_DRAFT_FLAGS.match, given)):
        return []
    [model] = tested.models(build, files=[path], placement=within_memory(choice, path, quietly=True).placement)
    with closing(pool.Worker(build, tested.limits([model])[1])) as worker:
        try:
            modes = diagnosis.modes(worker, model)
        except LlamarollError:  # It may put out embeddings. If it is broken, the server says how.
            return []
    if any(map(_GPU_FLAGS.match, given)):
        modes = [replace(mode, exact_head=False) for mode in modes]
    return doctor.server_flags(build, modes, offloaded=choice.placement.gpu_layers > 0)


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
    choice = with_gpu(choice, programs)
    build = choice.build(programs)
    path = _download(build, model, flags) if is_remote else header.files_of(path)[0]
    words = ["-hf", model] if is_remote else ["-m", str(path)]
    if not ({"-t", "--threads"} & set(flags) or "LLAMA_ARG_THREADS" in os.environ):
        words += ["-t", str(_cpus.threads())]  # llama.cpp's own count ignores a container's quota.
    words += _advice(choice, build, path, (*flags, *os.environ))
    click.echo(shlex.join(["llama-server", *words]) + " ..." * bool(flags), err=True)  # The flags may hold a key.
    start(build, ("llama-server", *words, *flags))
