import signal
import subprocess
import sys

import pytest
import support

LOADED = "import ctypes; ctypes.CDLL('libllama.so'); print(open('/proc/self/maps').read())"


def test_a_program_finds_the_patched_library_first(patched):
    assert str(patched.lib_dir / "libllama.so") in support.llamaroll("run", "--", sys.executable, "-c", LOADED).stdout


def test_a_shell_gets_the_same_settings_and_keeps_its_own(patched):
    exports = support.llamaroll("env", env={"LD_LIBRARY_PATH": "/it's mine"}).stdout
    script = exports + 'echo "$LD_LIBRARY_PATH"; echo "$LLAMA_CPP_LIB_PATH"'
    lines = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert lines == [f"{patched.lib_dir}:/it's mine", str(patched.lib_dir)]


def test_the_status_and_the_options_pass_through(patched):
    done = support.llamaroll("run", "sh", "-c", 'echo "$@"; exit 7', "sh", "--stock", "-h", status=7)
    assert done.stdout == "--stock -h\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_passes_through(patched, number):
    with support.start("run", "--", "sh", "-c", "echo; exec sleep 60", env={}, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == -number


def test_a_missing_program(patched):
    assert "cannot run llama-sever" in support.error("run", "--", "llama-sever")


@pytest.mark.slow
def test_a_tool_is_built_and_run():
    assert "--gdn-replay" in support.llamaroll("run", "--", "llama-server", "--help").stdout


APP = """
import os, sys, llamaroll
llamaroll.load(sys.argv[1], {arguments})
{then}
files = [line.split(maxsplit=5)[-1] for line in open("/proc/self/maps") if "/libllama.so" in line or "/libggml" in line]
print(*set(map(os.path.dirname, files)))
"""


@pytest.mark.parametrize("arguments", ["", "backend='cpu'", pytest.param("build=sys.argv[2]", marks=pytest.mark.slow)])
def test_load_does_not_follow_run_to_a_build_without_patches(patched, stock, arguments):
    app = (sys.executable, "-c", APP.format(arguments=arguments, then=""), support.tiny_model("qwen35"), patched.folder)
    done = support.llamaroll("run", "--stock", "--", *app)
    assert (done.stdout, "no patches" in done.stderr) == (f"{patched.lib_dir}\n", not arguments)


@pytest.mark.slow
def test_the_drop_in_takes_the_library_that_is_loaded(stock):
    app = APP.format(arguments="build=sys.argv[2]", then="import llamaroll.compat")
    assert support.python("-c", app, support.tiny_model("qwen35"), stock.folder).stdout == f"{stock.lib_dir}\n"
