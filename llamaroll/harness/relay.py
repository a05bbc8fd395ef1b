"""A relay on 127.0.0.1 that counts the bytes between an RPC client and its server."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from llamaroll.harness.loopback import HOST


@dataclass
class Relay:
    endpoint: str = ""
    bytes: int = 0
    """The bytes that have passed in both directions. Each is counted before it is passed on."""


@contextmanager
def relaying(endpoint: str) -> Iterator[Relay]:
    """Passes each connection on to the server at `endpoint`, until the block ends."""
    relay, lock = Relay(), threading.Lock()

    def pump(source: socket.socket, destination: socket.socket) -> None:
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with lock:
                    relay.bytes += len(data)
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((HOST, int(endpoint.rpartition(":")[2]))) as server:
                answers = threading.Thread(target=pump, args=(server, self.request), daemon=True)
                answers.start()
                pump(self.request, server)
                answers.join()

    with socketserver.ThreadingTCPServer((HOST, 0), Handler) as listener:
        listener.daemon_threads = True
        relay.endpoint = f"{HOST}:{listener.server_address[1]}"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            listener.shutdown()
