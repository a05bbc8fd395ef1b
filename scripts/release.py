"""Builds the wheel, the plain archive and the CUDA backend's wheel, or only the folder that a container image holds."""

import importlib.metadata
import io
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import click
import licences

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import run
from llamaroll.build import bundled, cuda
from llamaroll.build.choice import Choice
from llamaroll.build.options import BACKENDS, USUAL_TOOLS, can_build_ui, compiler
from llamaroll.build.result import MANIFEST, Build
from llamaroll.cli import run_command
from llamaroll.cli.common import NEW_FOLDER, define_option
from llamaroll.native import common_build, declarations

ROOT = Path(__file__).resolve().parent.parent
GLIBC = "2.17"
_SUBDIR = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_GCC = {"x86_64": 12, "aarch64": 14}
"""GCC 14 spills registers in the x86 kernel for one token, which then takes a tenth longer. ARM's variants need it."""
_STB_GLOBAL, _STB_GNU_UNIQUE = 1, 10
_OWN_CXX = "libstdc++-llamaroll.so"
_SEARCH = "libcertificates-llamaroll.so"
_LINKED_BY_VERSION = ("llama", "ggml", "ggml-base", "mtmd")
"""A program that was built against an ordinary llama.cpp asks for these as libNAME.so.1."""
_CUDA_ARCHITECTURES = "75-real;80-real;86-real;89-real;90;120-real;121-real"
"""For any other card from Turing on, the driver takes one of these as it is, or compiles 90's PTX."""
_CUDA_RUNTIME = ("nvidia-cuda-runtime", "nvidia-cublas")


def _environment(name: str, *packages: str, options: tuple[str, ...] = ()) -> Path:
    prefix = _places.cache() / "release" / f"{name}-{_files.digest([packages, options])[:8]}"
    if not (prefix / "ready").exists():
        click.echo(f"Installing {', '.join(packages)}", err=True)
        run("micromamba", "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", *options, *packages)
        (prefix / "ready").touch()
    return prefix


def use_toolchain() -> tuple[list[str], list[Path]]:
    """Makes conda-forge's tools the ones that build. Returns CMake settings, and the prefixes that get bundled from."""
    node = _environment("node", "nodejs=24")
    # OpenSSL then trusts the certificates in /etc/ssl, and has no path of this machine.
    openssl = _environment("openssl", "openssl=3", options=("--relocate-prefix", "/etc"))
    os.environ["PATH"] = os.pathsep.join([str(node / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    defines = [f"OPENSSL_ROOT_DIR={openssl}"]
    if sys.platform == "darwin":
        return defines, [openssl]
    subdir, triple = _SUBDIR[platform.machine()], f"{platform.machine()}-conda-linux-gnu"
    gcc = _environment("gcc", f"gxx_{subdir}={_GCC[platform.machine()]}", f"sysroot_{subdir}={GLIBC}")
    os.environ["CC"], os.environ["CXX"] = (str(gcc / "bin" / f"{triple}-{name}") for name in ("gcc", "g++"))
    os.environ["LDFLAGS"] = f"-s -Wl,-rpath-link,{openssl / 'lib'}"
    return defines, [openssl, gcc]


def _portable(backend: str, defines: list[str]) -> Choice:
    settings = tuple(f"{name}={value}" for name, value in bundled.portable_defines().items())
    return Choice(backend=backend, define=(*settings, *defines), no_edits=True)


def stage(backend: str, defines: list[str], into: Path) -> Build:
    """Makes a folder that has all that Python and the tools need, and no links."""
    if not can_build_ui():
        raise LlamarollError("the web UI needs Node.js 22.17 and npm 11, or newer. Install them.")
    made = _portable(backend, defines).build(USUAL_TOOLS)
    shutil.copytree(made.folder, into)
    build = Build.at(into)
    if not (into / "UI-LICENSES").exists():
        raise LlamarollError(f"npm did not build the web UI. Remove {made.folder}, and see the build's log.")
    declarations.bundle(build)
    common_build.bundle(build)
    for name in _LINKED_BY_VERSION if sys.platform == "linux" else ():
        needs = f"-L{build.lib_dir}", "-Wl,--no-as-needed,-rpath,$ORIGIN", f"-l{name}"
        run(*compiler("CC"), "-shared", "-xc", os.devnull, "-xnone", *needs, "-o", build.lib_dir / f"lib{name}.so.1")
    (into / "VENDOR-LICENSES").write_text("\n\n".join(licences.vendored()))
    # Repairing the wheel changes the sizes of the files.
    (into / MANIFEST).write_text(json.dumps(build.manifest | {"files": {}}, indent=2) + "\n")
    return build


def _add_cxx_library(folder: Path, gcc: Path) -> None:
    """An old system's libstdc++ is too old, so the build gets one of its own, under another name."""
    from elftools.elf.elffile import ELFFile

    own = folder / "lib" / _OWN_CXX
    run(_only(gcc, "bin/*-linux-gnu-strip"), "-o", own, gcc / "lib" / "libstdc++.so.6")
    # The loader would share its "unique" symbols with the system's libstdc++, which numpy loads into the same process.
    data = bytearray(own.read_bytes())
    table = ELFFile(io.BytesIO(data)).get_section_by_name(".dynsym")
    for info in range(table["sh_offset"] + 4, table["sh_offset"] + table["sh_size"], table["sh_entsize"]):
        if data[info] >> 4 == _STB_GNU_UNIQUE:
            data[info] = _STB_GLOBAL << 4 | data[info] & 15
    own.write_bytes(data)
    run("patchelf", "--set-soname", own.name, own)
    for path in _binaries(folder):
        _use_own_cxx_library(path, "$ORIGIN/../lib")


def _use_own_cxx_library(path: Path, search_path: str) -> None:
    # With versions of its own, no symbol binds to the system's copy, and auditwheel asks nothing of that.
    path.write_bytes(path.read_bytes().replace(b"GLIBCXX_3.4", b"OWN_CXX_3.4").replace(b"CXXABI_1.3", b"OWNABI_1.3"))
    run("patchelf", "--replace-needed", "libstdc++.so.6", _OWN_CXX, path)
    run("patchelf", "--set-rpath", search_path, path)


def _add_certificate_search(folder: Path, openssl: Path) -> None:
    """Puts scripts/certificates.c before libssl, in every file that needs that."""
    users = [path for path in _binaries(folder) if "libssl." in run("patchelf", "--print-needed", path)]
    flags = f"-I{openssl / 'include'}", f"-L{openssl / 'lib'}", "-lssl", "-lcrypto"
    run(*compiler("CC"), "-shared", "-fPIC", ROOT / "scripts/certificates.c", *flags, "-o", folder / "lib" / _SEARCH)
    for path in users:
        run("patchelf", "--add-needed", _SEARCH, path)


def _binaries(folder: Path) -> list[Path]:
    return [*folder.glob("bin/*"), *folder.glob("*/*.so*")]


def _libraries(top: Path) -> set[Path]:
    return {path.relative_to(top) for path in top.rglob("*") if re.search(r"\.(so(\.[\d.]+)?|dylib)$", path.name)}


def _wheel(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "wheel", *arguments)


def _only(folder: Path, pattern: str) -> Path:
    [path] = folder.glob(pattern)
    return path


def _manylinux() -> str:
    return f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"


def make_wheel(backend: str, defines: list[str], prefixes: list[Path], work: Path, out: Path) -> None:
    run(sys.executable, "-m", "build", "--wheel", "--outdir", work / "pure", ROOT)
    _wheel("unpack", "-d", work / "open", _only(work / "pure", "*.whl"))
    top = _only(work / "open", "*")
    folder = stage(backend, defines, top / "llamaroll" / bundled.FOLDER.name).folder
    if sys.platform == "linux":
        _add_certificate_search(folder, prefixes[0])
    ours = _libraries(top)
    if sys.platform == "linux":
        _add_cxx_library(folder, prefixes[-1])
    about = _only(top, "*.dist-info/WHEEL")
    tag = "macosx_14_0_arm64" if sys.platform == "darwin" else f"linux_{platform.machine()}"
    about.write_text(about.read_text().replace("Purelib: true", "Purelib: false").replace("none-any", f"none-{tag}"))
    _wheel("pack", "-d", work, top)
    libraries = os.pathsep.join(str(prefix / "lib") for prefix in prefixes)
    if sys.platform == "darwin":
        repair = ["env", f"DYLD_LIBRARY_PATH={libraries}", "delocate-wheel"]
    else:
        repair = ["env", f"LD_LIBRARY_PATH={libraries}", "auditwheel", "repair", "--only-plat", "--plat", _manylinux()]
    run(*repair, "-w", work / "repaired", _only(work, "*.whl"))
    _wheel("unpack", "-d", work / "final", wheel := _only(work / "repaired", "*.whl"))
    top = _only(work / "final", "*")
    foreign = [path.name for path in _libraries(top) - ours]
    foreign += ["libgcc_s.so"] * (sys.platform == "linux")  # GCC links parts of libgcc into every program.
    (_only(top, f"*/{folder.name}") / "RUNTIME-LICENSES").write_text(licences.of_libraries(foreign, prefixes))
    for path in top.rglob("libcrypto*"):  # The system's settings are for the system's OpenSSL, and can stop this one.
        path.write_bytes(path.read_bytes().replace(b"openssl.cnf\0", b"bundled.cnf\0"))
        if sys.platform == "darwin":
            run("codesign", "--force", "--sign", "-", path)
    out.mkdir(parents=True, exist_ok=True)
    _wheel("pack", "-d", out, top)
    click.echo(out / wheel.name)
    click.echo(_archive(top, out / f"{top.name}-{sys.platform}-{platform.machine()}.tar.gz"))


def build_cuda(defines: list[str]) -> Build:
    """Builds with the main wheel's compiler and settings, and with NVIDIA's wheels even where there is a toolkit."""
    nvcc = Path(sysconfig.get_path("purelib"), cuda.WHEELS, "bin/nvcc")
    own = [f"CMAKE_CUDA_COMPILER={nvcc}", f"CMAKE_CUDA_ARCHITECTURES={_CUDA_ARCHITECTURES}", "GGML_CUDA_NCCL=OFF"]
    return _portable("cuda", own + defines).build()


def make_cuda_wheel(made: Build, work: Path, out: Path) -> Path:
    """Packs only the backend. It finds the main wheel's libraries and NVIDIA's in the same folder of packages."""
    name, version = bundled.CUDA.name, importlib.metadata.version("llamaroll")
    folder, about = work / "cuda" / name, work / "cuda" / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    shutil.copy(made.lib_dir / bundled.CUDA_LIBRARY, folder)
    shutil.copy(made.folder / "LICENSE", folder)
    shutil.copy(ROOT / "LICENSE", folder / "LLAMAROLL-LICENSE")
    places = (f"llamaroll/{bundled.FOLDER.name}", cuda.WHEELS)
    _use_own_cxx_library(folder / bundled.CUDA_LIBRARY, ":".join(f"$ORIGIN/../{place}/lib" for place in places))
    _files.write(folder / MANIFEST, json.dumps(made.manifest | {"files": {}}, indent=2) + "\n")
    # Any later release of NVIDIA's libraries with the same major number will do.
    needs = [f"{each}~={'.'.join(importlib.metadata.version(each).split('.')[:2])}" for each in _CUDA_RUNTIME]
    fields = ["Metadata-Version: 2.4", f"Name: {name}", f"Version: {version}", "License-Expression: MIT"]
    fields += ["Summary: The CUDA backend of llamaroll's wheel"]
    fields += [f"Requires-Dist: {each}" for each in (f"llamaroll=={version}", *needs)]
    _files.write(about / "METADATA", "\n".join(fields) + "\n")
    _files.write(about / "WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-{_manylinux()}\n")
    _wheel("pack", "-d", out, folder.parent)
    return out / f"{name}-{version}-py3-none-{_manylinux()}.whl"


def _archive(top: Path, path: Path) -> Path:
    """The libraries keep their places, since they find each other by relative paths."""
    name, folder = path.name.removesuffix(".tar.gz"), Path("llamaroll", bundled.FOLDER.name)
    (top / "bin").symlink_to(folder / "bin")
    shutil.rmtree(top / folder / "python")
    with tarfile.open(path, "w:gz") as archive:
        for part in (top / "bin", top / folder, *top.glob("llamaroll.libs"), *top.glob("llamaroll/.dylibs")):
            archive.add(part, Path(name, part.relative_to(top)))
        archive.add(ROOT / "LICENSE", Path(name, "LICENSE"))
    return path


@click.command()
@click.option("--out", type=NEW_FOLDER, required=True, help="The folder to write to.")
@click.option("--backend", type=click.Choice(BACKENDS), help="[default: metal on macOS, and otherwise cpu]")
@click.option(
    "--folder-only", is_flag=True, help="Make OUT the build's folder, with this system's tools and libraries."
)
@click.option("--cuda", "with_cuda", is_flag=True, help="Also build the CUDA backend, as a wheel of its own.")
@define_option
def release(out: Path, backend: str | None, folder_only: bool, with_cuda: bool, define: tuple[str, ...]) -> None:
    """Build a wheel that carries the patched llama.cpp and its tools, and a plain archive of those."""
    backend = backend or ("metal" if sys.platform == "darwin" else "cpu")
    if with_cuda and (folder_only or backend != "cpu" or sys.platform != "linux"):
        raise LlamarollError("--cuda adds to the CPU's wheel, on Linux. Leave it out, or --backend and --folder-only.")
    if folder_only:
        stage(backend, list(define), out.resolve())
        return
    defines, prefixes = use_toolchain()
    defines += define
    with tempfile.TemporaryDirectory() as work:
        make_wheel(backend, defines, prefixes, Path(work), out.resolve())
        if with_cuda:
            click.echo(make_cuda_wheel(build_cuda(defines), Path(work), out.resolve()))


if __name__ == "__main__":
    run_command(release, "scripts/wheel")
