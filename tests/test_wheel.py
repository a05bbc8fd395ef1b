"""The wheel that scripts/wheel builds, where there is no compiler, no git and no cache to write to."""

import contextlib
import hashlib
import http.server
import json
import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import httpx2
import openai
import pytest
import support

from llamaroll.harness.loopback import Listener

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"this needs {missing}")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """LLAMAROLL_DIST may name a folder that scripts/wheel has written already."""
    if not (folder := os.environ.get("LLAMAROLL_DIST")):
        subprocess.run([support.ROOT / "scripts/wheel", "--out", folder := tmp_path_factory.mktemp("dist")], check=True)
    return Path(folder)


@pytest.fixture(scope="module")
def wheel(dist):
    [path] = dist.glob("llamaroll-*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The bin folder of an environment that has the wheel, but neither CMake nor Ninja."""
    folder, env = tmp_path_factory.mktemp("venv"), {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", wheel, "openai"], check=True, env=env)
    subprocess.run([folder / "bin/pip", "uninstall", "-qy", "cmake", "ninja"], check=True, env=env)
    return folder / "bin"


@pytest.fixture(scope="module")
def bundle(installed):
    [folder] = installed.parent.glob("lib/*/site-packages/llamaroll/bundled")
    return folder


@pytest.fixture
def bare(tmp_path):
    """An environment with no programs, whose home is a file, so that not even root can make a cache in it."""
    (tmp_path / "home").touch()
    return {"PATH": "/nowhere", "HOME": str(tmp_path / "home")}


@pytest.fixture(scope="module")
def model(talking):
    return talking("talking-hybrid", quantized=True)


def call(*command, env, cwd="/", status=0):
    done = subprocess.run([*map(str, command)], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextlib.contextmanager
def serving(*command, env):
    with Listener("the server", command, env) as listener:
        url = f"http://{listener.endpoint}"
        listener.wait_until(lambda: httpx2.get(f"{url}/health", trust_env=False).is_success)
        yield url


def stream(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    chunks = client.chat.completions.create(model="any", messages=QUESTION, stream=True, temperature=0, max_tokens=16)
    return (text for chunk in chunks if chunk.choices and (text := chunk.choices[0].delta.content))


def test_it_has_an_old_tag_each_library_once_and_the_licences(wheel):
    print(f"{wheel.name}: {wheel.stat().st_size / 2**20:.1f} MiB")
    assert f"manylinux_2_17_{platform.machine()}" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        large = [entry.CRC for entry in archive.infolist() if entry.file_size > 100_000]
        licences = "".join(archive.read(name).decode() for name in archive.namelist() if "LICENSE" in name)
    assert len(large) == len(set(large))
    for name in (
        "The ggml authors",
        "==== openssl",
        "==== libgomp",
        "==== libstdcxx",
        "==== libgcc",
        "GNU GENERAL PUBLIC LICENSE",
        "GCC RUNTIME LIBRARY EXCEPTION",
        "/gnu/gcc/gcc-",
        "cpp-httplib",
        "xxhash",
        "Niels Lohmann",
        "svelte",
    ):
        assert name in licences


def test_the_readmes_example_and_a_conversation_run(installed, bare, model, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (support.ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "model.gguf").symlink_to(model)
    chat = f"    print(model.chat({QUESTION}).read(), model.context().same_bits)"
    said = call(installed / "python", "-W", "error", "-c", example + chat, env=bare, cwd=tmp_path)
    assert re.search("Paris.* True", said, re.DOTALL)


def test_doctor_and_check_run(installed, bare, model):
    assert "bit for bit" in call(installed / "llamaroll", "doctor", model, env=bare)
    assert "The contract holds" in call(installed / "llamaroll", "check", env=bare)


@pytest.mark.parametrize("tool", ["cli", "server", "perplexity", "mtmd-cli", "gguf-split", "imatrix", "completion"])
def test_the_usual_tools_run(installed, bare, tool):
    assert "version" in call(installed / "llamaroll", "run", "--", f"llama-{tool}", "--version", env=bare)


def test_anything_else_is_built_from_source(installed, bare):
    assert "no C compiler was found" in call(installed / "llamaroll", "check", "--stock", env=bare, status=2)


def test_a_program_that_was_linked_elsewhere_gets_the_bundled_library(installed, bundle, bare, server_build, model):
    command = [installed / "llamaroll", "run", "--", "/lib64/ld-linux-x86-64.so.2", "--list"]
    listing = call(*command, server_build.lib_dir / "libllama-bench-impl.so", env=bare)
    assert f"libllama.so.1 => {bundle}/lib/" in listing


def test_the_drop_in_finds_the_backends(installed, model):
    """The test's own environment has llama-cpp-python, and lends it."""
    [packages] = installed.parent.glob("lib/*/site-packages")
    program = f"import llamaroll.compat as c; print(c.Llama({str(model)!r}, verbose=False)('1, 2, 3,', max_tokens=3))"
    assert " 4," in call(sys.executable, "-c", program, env={"PATH": "/nowhere", "PYTHONPATH": str(packages)})


def test_the_archive_serves(dist, bare, model, tmp_path):
    with tarfile.open(*dist.glob("*.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with serving(*tmp_path.glob("*/bin/llama-server"), "-m", model, env=bare) as url:
        assert "Paris" in "".join(stream(url))


@pytest.fixture
def hub(model, tmp_path):
    """An HTTPS server that has one repository. Gives the environment that leads to it."""
    data, name, commit = model.read_bytes(), "talking-Q8_0.gguf", "a" * 40
    entry = {"type": "file", "path": name, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
    pages = {
        "/api/models/me/talking/refs": json.dumps({"branches": [{"name": "main", "targetCommit": commit}]}).encode(),
        f"/api/models/me/talking/tree/{commit}?recursive=true": json.dumps([entry]).encode(),
        f"/me/talking/resolve/{commit}/{name}": data,
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in pages else 404)
            self.send_header("Content-Length", str(len(pages.get(self.path, b""))))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(pages.get(self.path, b""))

    key, certificate = tmp_path / "key", tmp_path / "certificate"
    subject = ("-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1")
    call(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *subject,
        env=None,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with support.serving(Handler, tls) as host:
        yield {
            "HF_ENDPOINT": f"https://{host}",
            "SSL_CERT_FILE": str(certificate),
            "LLAMA_CACHE": str(tmp_path / "hub"),
        }


@pytest.mark.parametrize("command", [["serve"], ["run", "--", "llama-server", "-hf"]], ids=["serve", "the server"])
def test_a_model_is_downloaded_over_https(installed, bare, hub, command):
    with serving(installed / "llamaroll", *command, "me/talking:Q8_0", env=bare | hub) as url:
        assert "Paris" in "".join(stream(url))
        assert httpx2.get(f"{url}/props").json()["rollback"]["window"] == (7 if command == ["serve"] else 4)


def test_a_wrong_name_or_certificate_is_an_error(installed, bare, hub):
    assert "404" in call(installed / "llamaroll", "serve", "me/other", env=bare | hub, status=2)
    del hub["SSL_CERT_FILE"]
    assert "verification failed" in call(installed / "llamaroll", "serve", "me/talking", env=bare | hub, status=2)


@needs("unshare")
@pytest.mark.parametrize(
    "place",
    [
        "ssl/cert.pem",
        "ssl/certs/ca-certificates.crt",
        "pki/tls/certs/ca-bundle.crt",
        "pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "ssl/ca-bundle.pem",
    ],
)
def test_the_certificates_of_each_distribution_are_found(bundle, bare, hub, place, tmp_path):
    """The server runs without Python, and sees a folder with only that file as /etc."""
    (path := tmp_path / "etc" / place).parent.mkdir(parents=True)
    shutil.copy(hub.pop("SSL_CERT_FILE"), path)
    script = f'{shutil.which("mount")} --bind "$0" /etc && exec "$@"'
    command = [shutil.which("unshare"), "--map-root-user", "--mount", "/bin/sh", "-c", script, tmp_path / "etc"]
    command += [bundle / "bin/llama-server", "-hf", "me/talking:Q8_0"]
    assert "verification failed" in call(*command, env=bare | hub | {"SSL_CERT_FILE": os.devnull}, status=1)
    with serving(*command, env=bare | hub) as url:
        assert "Paris" in "".join(stream(url))


@needs("chromium")
def test_the_web_ui_holds_a_conversation(installed, bare, model):
    playwright = pytest.importorskip("playwright.sync_api")
    quiet = [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    with (
        serving(installed / "llamaroll", "serve", model, "--temp", 0, "-n", 30, env=bare) as url,
        playwright.sync_playwright() as tools,
    ):
        page = tools.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.goto(url)
        for country, city in (("France", "Paris"), ("Italy", "Rome")):
            box = page.get_by_role("textbox").last
            box.fill(f"What is the capital of {country}?")
            box.press("Enter")
            page.get_by_text(city).first.wait_for(timeout=60_000)
            page.wait_for_timeout(3000)


@needs("qemu-x86_64")
@pytest.mark.parametrize(("cpu", "variant"), [("Nehalem", "sse42"), ("Haswell", "haswell")])
def test_an_older_cpu_picks_kernels_that_it_can_run(bundle, bare, model, cpu, variant):
    command = [
        shutil.which("qemu-x86_64"),
        "-cpu",
        cpu,
        bundle / "bin/llama-completion",
        "-m",
        model,
        "-c",
        256,
        "-no-cnv",
    ]
    said = call(*command, "-p", "1, 2, 3,", "-n", 2, "--temp", 0, "--no-warmup", "-t", 2, env=bare)
    assert "1, 2, 3, 4" in said
    assert ("AVX2 = 1" in said, "AVX512" in said) == (variant == "haswell", False)


@pytest.mark.parametrize("variant", ["sse42", "haswell", "skylakex"])
def test_other_cpus_kernels_have_the_same_bits(bundle, variant, tmp_path):
    others = shutil.ignore_patterns(
        *(path.name for path in bundle.glob("lib/libggml-cpu-*") if variant not in path.name)
    )
    if variant == "skylakex" and "avx512bw" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    shutil.copytree(bundle, copy := tmp_path / "llamaroll/bundled", ignore=others)
    (tmp_path / "llamaroll.libs").symlink_to(bundle.parent.with_suffix(".libs"))
    support.python("-m", "pytest", "-q", "--build", copy, support.ROOT / "tests/patches/test_same_bits_ops.py")
    library = ("--lib", copy / "lib", "--include", copy / "include", "--arch", "qwen35moe,mamba2,kimi-k3,gemma3")
    assert {each["compared"] for each in support.report("check", *library)["models"]} == {"bits"}


@needs("debootstrap", "unshare")
@pytest.mark.skipif(os.getuid() != 0, reason="only root can make and enter another root")
def test_from_pip_to_the_first_token_in_a_root_with_only_python(wheel, model, tmp_path):
    """Prints the seconds. The root's pip has an empty cache, and uses this machine's index and certificates."""
    root, home = tmp_path / "root", tmp_path / "root/home/user"
    call("debootstrap", "--variant=minbase", "--include=python3,python3-venv", "bookworm", root, env=None)
    for path in ("etc/resolv.conf", "etc/hosts", "etc/ssl/certs/ca-certificates.crt"):
        shutil.copy(f"/{path}", root / path)
    home.mkdir()
    shutil.copy(wheel, home)
    shutil.copy(model, home / "model.gguf")
    [example] = re.findall(r"```python\n(.*?)```", (support.ROOT / "README.md").read_text(), re.DOTALL)
    (home / "example.py").write_text(example)
    call("chown", "-R", "1000", home, env=None)
    env = {
        "PATH": "/home/user/venv/bin:/usr/bin:/usr/sbin",
        "HOME": "/home/user",
        "PIP_CERT": "/etc/ssl/certs/ca-certificates.crt",
    }
    enter = ["/usr/bin/unshare", f"--root={root}", "--wd=/home/user", "--mount-proc", "--setuid=1000", "--setgid=1000"]
    assert call(*enter, "sh", "-c", "command -v cc git cmake; python3 -m venv venv", env=env) == ""
    started = time.monotonic()
    call(*enter, "pip", "install", wheel.name, env=env)
    with serving(*enter, "llamaroll", "serve", "model.gguf", env=env) as url:
        first = next(pieces := stream(url))
        print(f"{time.monotonic() - started:.1f} s from pip install to the first token")
        assert "Paris" in first + "".join(pieces)
    assert call(*enter, "python", "example.py", env=env)
    assert "bit for bit" in call(*enter, "llamaroll", "doctor", "model.gguf", env=env)
