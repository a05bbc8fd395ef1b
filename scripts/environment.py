"""Installs the checkout into its virtual environment. The stamp is written last, so a killed run is repeated."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path


def install(venv: Path, requirement: str, stamp: Path, wanted: str) -> None:
    venv.mkdir(exist_ok=True)
    with (venv.parent / "pyproject.toml").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        python = venv / "bin" / "python"
        stamps = {path: path.read_text() for path in venv.glob("ready-*")}
        if python.exists() and stamps.get(stamp) == wanted:
            return
        print(f"Setting up {venv}")
        # An active environment is updated in place, since this very program and maybe the tests run from it.
        active = Path(sys.prefix).resolve() == venv.resolve()
        if not active and (not python.exists() or wanted not in stamps.values()):
            shutil.rmtree(venv)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True, capture_output=True, text=True)
        for_tests = requirement.endswith("[dev]")
        # The tests start Python hundreds of times, and under PYTHONDONTWRITEBYTECODE each start would compile numpy.
        bytecode = "--compile" if for_tests else "--no-compile"
        pip = [python, "-m", "pip", "install", "--quiet", bytecode, "--editable", requirement]
        # llama-cpp-python is wanted without its own library. Such a wheel must not get into pip's cache.
        env = os.environ | {"CMAKE_ARGS": "-DLLAMA_BUILD=OFF", "PIP_NO_CACHE_DIR": "1"} if for_tests else None
        subprocess.run(pip, check=True, capture_output=True, text=True, env=env)
        stamp.write_text(wanted)


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, subprocess.CalledProcessError) as error:
        output = (getattr(error, "stderr", "") or getattr(error, "stdout", "") or str(error)).strip()
        print(f"error: set-up failed ({output.splitlines()[-1]}). Check the network, pip's settings and free space.")
        sys.exit(2)
