"""Fetches a llama-cpp-python sdist from the index that pip would use."""

import configparser
import os
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import httpx2
import platformdirs
import unearth
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from llamaroll._errors import LlamarollError
from llamaroll._progress import announce

PROJECT = "llama-cpp-python"
_OFFLINE = "Check the network and pip's index settings, or pass --sdist FILE."


def pip_settings() -> dict[str, str]:
    """Reads pip's settings in pip's order of precedence. pip itself may not be installed."""
    named = os.environ.get("PIP_CONFIG_FILE")
    files = [Path(folder) / "pip.conf" for folder in platformdirs.site_config_dir("pip", multipath=True).split(":")]
    files.append(Path("/etc/pip.conf"))
    if not (named and Path(named).exists()):
        user = (Path.home() / ".pip", Path.home() / ".config/pip", platformdirs.user_config_path("pip"))
        files += [folder / "pip.conf" for folder in user]
    files.append(Path(sys.prefix) / "pip.conf")
    if named:
        files = [] if named == os.devnull else [*files, Path(named)]
    parser = configparser.RawConfigParser()
    try:
        parser.read(files, encoding="utf-8")
    except configparser.Error as error:
        raise LlamarollError(f"cannot read pip's settings: {' '.join(str(error).split())}. Mend that file.") from None
    pairs = [pair for name in ("global", "install") if parser.has_section(name) for pair in parser.items(name)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value for name, value in pairs}


def _proxy(address: str | None) -> httpx2.Proxy | None:
    """Returns the proxy of pip's setting, in which the scheme is optional."""
    try:
        return httpx2.Proxy(address if "://" in address else f"http://{address}") if address else None
    except (ValueError, httpx2.InvalidURL):  # The error's text may hold a password.
        raise LlamarollError("pip's proxy setting is not a proxy's URL. Write it as http://HOST:PORT.") from None


@contextmanager
def _finder() -> Iterator[unearth.PackageFinder]:
    settings = pip_settings()
    finder_links = settings.get("find-links", "").split()
    trusted = settings.get("trusted-host", "").split()
    indexes = []
    if settings.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
        default = unearth.PackageFinder().sources[0]["url"]
        indexes = [settings.get("index-url", default), *settings.get("extra-index-url", "").split()]
    elif not finder_links:
        raise LlamarollError("pip's settings allow no index. Pass --sdist FILE.")
    try:
        bundle = settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
        tls = ssl.create_default_context(cafile=bundle) if bundle else httpx2.create_ssl_context()
        if "client-cert" in settings:
            tls.load_cert_chain(settings["client-cert"])
    except OSError as error:
        raise LlamarollError(f"cannot load pip's certificates ({error}). Mend its cert setting.") from None
    timeout = float(settings.get("timeout") or settings.get("default-timeout") or 30)
    proxy = _proxy(settings.get("proxy"))
    # unearth's own transport for trusted hosts would go around the proxy.
    mounts = {f"all://{host}": httpx2.HTTPTransport(verify=False, proxy=proxy) for host in trusted if proxy}
    try:
        with PyPIClient(
            trusted_hosts=trusted, verify=tls, timeout=timeout, proxy=proxy, mounts=mounts, follow_redirects=True
        ) as client:
            client.auth = MultiDomainBasicAuth(prompting=False, index_urls=indexes)
            session = cast(Fetcher, client)  # unearth's client does not quite match its own protocol.
            yield unearth.PackageFinder(
                session, index_urls=indexes, find_links=finder_links, trusted_hosts=trusted, no_binary=[PROJECT]
            )
    except (httpx2.HTTPError, unearth.URLError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise LlamarollError(f"cannot download {PROJECT} ({cause}). {_OFFLINE}") from None


def _find(finder: unearth.PackageFinder, requirement: str) -> unearth.Package:
    package = finder.find_best_match(requirement).best
    if package is None:
        raise LlamarollError(f"the package index has no sdist of {requirement}. {_OFFLINE}")
    return package


def newest() -> str:
    with _finder() as finder:
        return str(_find(finder, PROJECT).version)


def fetch(version: str, destination: Path) -> None:
    announce(f"Downloading {PROJECT} {version}")
    with _finder() as finder:
        link = _find(finder, f"{PROJECT}=={version}").link
        with finder.session.get_stream(link.normalized) as response, destination.open("wb") as file:
            response.raise_for_status()
            file.writelines(response.iter_bytes())
