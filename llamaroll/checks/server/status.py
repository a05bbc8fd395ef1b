"""Checks of what llama-server says about itself."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from llamaroll import _files
from llamaroll._process import run
from llamaroll.build import shim
from llamaroll.build.result import Build
from llamaroll.checks.server.client import connected, text
from llamaroll.harness import llama_server, server_models
from llamaroll.harness.llama_server import Server
from llamaroll.models import tiny


def counters(server: Server) -> dict[str, float]:
    """The values in /metrics, by name without the prefix."""
    page = server.http.get("/metrics").text
    return {name: float(value) for name, value in re.findall(r"^llamacpp:(\S+) (\S+)$", page, re.MULTILINE)}


def _run(build: Build, *arguments: object) -> tuple[int, str]:
    command = [str(build.bin_dir / "llama-server"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={"GGML_NO_BACKTRACE": "1"}, check=False)
    return done.returncode, done.stdout + done.stderr


def _no_tokenizer(build: Build) -> bool:
    status, output = _run(build, "-m", tiny.candidates("qwen35", build.base)[0], "--host", "127.0.0.1", "--port", 0)
    return status == 1 and "has no tokenizer" in output


def _ui_missing(build: Build) -> bool:
    with connected(build) as client:
        page = client.server.http.get("/").text
    return "built without its web UI" in page and "built without its own" in " ".join(_run(build, "--help")[1].split())


def _version(build: Build) -> bool:
    series = f"llamaroll's series for {build.base} (source tree {build.manifest['tree'][:12]})"
    return series in _run(build, "--version")[1]


def _rollback_status(build: Build) -> bool:
    """After the first request, one goes back in the window, one to a checkpoint, and one to the start."""
    prompt = text(400, 1)
    with connected(build, "-np", 1, "--cache-ram", 0, "--gdn-replay", "--metrics") as client:
        client.ask(prompt)
        again = [client.again(prompt[:length], [5]) for length in (398, 350, 100)]
        [slot], props = (client.server.http.get(path).json() for path in ("/slots", "/props"))
        found = counters(client.server)
    rewinds = [found.get(f'rewinds_total{{kind="{kind}"}}') for kind in ("window", "checkpoint", "start")]
    if rewinds != [1, 1, 1] or found.get("tokens_decoded_again_total") != sum(again):
        return False
    shared = {"mode": "replay", "window": 8, "checkpoint_bytes": slot["rollback"]["checkpoint_bytes"]}
    return bool(shared["checkpoint_bytes"]) and all(shared.items() <= of["rollback"].items() for of in (slot, props))


def _start_fields(build: Build) -> bool:
    """Each request starts from another source, or loses its matching tokens for another cause."""
    first, second = text(200, 1), text(200, 2)
    steps: list[tuple[list[int], dict[str, object], dict[str, int]]] = [
        (first, {}, {}),
        ([*first, 5], {}, {"match": 200, "from_slot": 200}),
        ([*first, 6], {"id_slot": 1}, {"match": 200, "from_other_slot": 200}),
        (second, {}, {}),
        (second, {"id_slot": 1}, {"match": 199, "from_other_slot": 199}),
        ([*first, 7], {}, {"match": 200, "from_memory": 200}),
        ([*first[:20], 5, *text(50, 3)], {}, {"match": 20, "again": 20, "again_no_checkpoint": 20}),
        (second, {"cache_prompt": False}, {"match": 199, "again": 199, "again_cache_off": 199}),
        (second, {"lora": [{"id": 0, "scale": 0.5}]}, {"match": 199, "again": 199, "again_lora": 199}),
    ]
    with connected(build, "-np", 2, "--no-cache-idle-slots", lora=True) as client:
        for prompt, options, counts in steps:
            timings = client.ask(prompt, 9, **{"id_slot": 0} | options)["timings"]
            wanted = {f"cache_{name}_n": count for name, count in ({"match": 0, "again": 0} | counts).items()}
            if {name: timings[name] for name in timings if name.startswith("cache_") and name != "cache_n"} != wanted:
                return False
        return client.server.log.count("matching tokens decoded again") == len(steps)


def _same_bits_flag(build: Build) -> bool:
    """A hybrid has the same bits unless a flag says no, and an attention model only if a flag says yes.

    Where they are off, the start-up says why.
    """
    cases = [
        ("qwen35", [], None),
        ("qwen35", ["--no-same-bits"], "turned off"),
        ("llama", [], "only on request"),
        ("llama", ["--same-bits"], None),
    ]
    for architecture, flags, cause in cases:
        with llama_server.serving(build, "-m", server_models.model(build, architecture, "target"), *flags) as server:
            said = re.findall("the same bits are off, since (.*)", server.log)
            if server.same_bits == bool(cause) or [str(cause) in line for line in said] != [True] * bool(cause):
                return False
    return True


def _backends_beside(build: Build) -> bool:
    """A file that is named like a backend is loaded from the library's folder, and not from the current one."""
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(name, "probe.c")
        source.write_text("#include <stdio.h>\n__attribute__((constructor)) static void say(void) { puts(PLACE); }\n")
        for library in build.lib_dir.glob("libggml*"):
            _files.write(folder / "lib" / library.name, library.read_bytes())
        for place in ("lib", "downloads"):
            shim.compile_once(source, build, folder / place / "libggml-blas-probe.so", f'-DPLACE="loaded from {place}"')
        env = {"LD_LIBRARY_PATH": str(folder / "lib"), "DYLD_LIBRARY_PATH": str(folder / "lib")}
        said = run(build.bin_dir / "llama-server", "--list-devices", cwd=folder / "downloads", env=env)
    return "loaded from lib" in said and "loaded from downloads" not in said


CHECKS: dict[str, Callable[[Build], bool]] = {
    "no-tokenizer": _no_tokenizer,
    "ui-missing": _ui_missing,
    "version": _version,
    "rollback-status": _rollback_status,
    "start-fields": _start_fields,
    "backends-beside": _backends_beside,
    "same-bits-flag": _same_bits_flag,
}
