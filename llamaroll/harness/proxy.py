"""nginx on loopback, in round robin over some servers."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx2

from llamaroll._errors import LlamarollError
from llamaroll.harness.llama_server import Server
from llamaroll.harness.loopback import HOST, PATIENCE, ServerError


@contextmanager
def round_robin(servers: Sequence[Server]) -> Iterator[Server]:
    """Yields a server whose requests go to each of these in turn."""
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        raise LlamarollError("nginx is missing. Install it, such as with `apt-get install nginx-light`.")
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        endpoint = f"{HOST}:{reservation.getsockname()[1]}"
        upstream = "".join(f"server {HOST}:{server.http.base_url.port}; " for server in servers)
        places = "".join(f"{kind}_temp_path .; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        Path(folder, "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {places}"
            f"upstream llama {{ {upstream}}} server {{ listen {endpoint}; client_max_body_size 0; location / {{"
            f"proxy_pass http://llama; proxy_buffering off; proxy_read_timeout {PATIENCE}s; }} }} }}"
        )
        with (
            subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process,
            httpx2.Client(base_url=f"http://{endpoint}", trust_env=False, timeout=PATIENCE) as http,
        ):
            try:
                while process.poll() is None:
                    with suppress(httpx2.TransportError):
                        http.get("/health")
                        break
                    time.sleep(0.01)
                else:
                    raise ServerError("nginx did not start.")
                yield replace(servers[0], http=http)
            finally:
                process.terminate()
