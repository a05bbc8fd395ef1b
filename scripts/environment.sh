# Sourced by the other scripts. `ensure_environment EXTRAS` leaves a ready virtual environment in $venv.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

ensure_environment() {
    local stamp=$venv/ready-$1 wanted python
    wanted="$(cksum <"$root/pyproject.toml") $root"
    if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" "$root/scripts/environment.py" "$venv" "${root}[$1]" "$stamp" "$wanted" >&2 || exit $?
            return
        fi
    done
    echo "error: Python 3.11 or newer was not found. Install it, or name it in PYTHON." >&2
    exit 2
}
