"""Helpers for running llamaroll as a user does."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from llamaroll.models import tiny

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "llamaroll"]
NO_SNAPSHOTS = {"arwkv7", "jamba", "mamba", "minimax-01", "rwkv6", "rwkv6qwen2", "rwkv7"}


def python(*arguments, status=0, env=None, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def llamaroll(*arguments, **options):
    return python(*COMMAND[1:], *arguments, **options)


def as_visitor(cache, *command, env, status=0, python=sys.executable, cwd=None):
    """Runs Python as someone who can only read the cache. Root gives the files and its right to ignore that away."""
    prefix = [shutil.which("setpriv"), "--bounding-set=-dac_override,-fowner"] if os.getuid() == 0 else []
    subprocess.run(["chown", "-R", "65534", cache] if prefix else ["chmod", "-R", "a-w", cache], check=True)
    env = os.environ | env | {"LLAMAROLL_CACHE": str(cache)}
    done = subprocess.run([*prefix, python, *command], env=env, cwd=cwd, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert done.returncode == status, done.stderr
    return done


def tiny_model(architecture):
    return tiny.candidates(architecture, "0.3.38")[0]


def split(model, path, *, tensors):
    """Copies a model into parts of so many tensors, with the gguf package's own splitter. Returns their paths."""
    import gguf

    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), split_max_tensors=tensors)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-*-of-*.gguf"))


def start(*arguments, env, **options):
    """A run in its own process group that heeds Ctrl-C, which a test run in the background would otherwise ignore."""
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | env,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def report(*arguments, **options):
    return json.loads(llamaroll(*arguments, "--json", **options).stdout)


def verdicts(*arguments, **options):
    """A check's verdicts by model and scenario."""
    return {(r["model"], r["scenario"]): r["verdict"] for r in report("check", *arguments, **options)["results"]}


def error(*arguments, **options):
    """The one line that misuse ends in."""
    done = llamaroll(*arguments, status=2, **options)
    assert "Traceback" not in done.stderr
    [line] = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.stderr.endswith(line + "\n")
    return line


@contextlib.contextmanager
def serving(handler, tls=None):
    """Runs an HTTP server on this machine, and yields its host and port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def git(folder, *arguments, check=True):
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@llamaroll.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, "-C", folder, *arguments], capture_output=True, text=True, check=check)
    return done.stdout


def contents(folder):
    """Every file's bytes, outside .git."""
    files = [path for path in folder.rglob("*") if path.is_file() and ".git" not in path.relative_to(folder).parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def cpu_has(library, feature):
    return f"{feature} = 1".encode() in library.ffi.string(library.c.llama_print_system_info())
