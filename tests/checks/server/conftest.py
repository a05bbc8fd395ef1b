from contextlib import contextmanager

import pytest

from llamaroll.checks.server.client import connected


@pytest.fixture
def start(server_build, tmp_path):
    """Starts a server whose disk cache is in tmp_path, and ends it as a service manager would."""

    @contextmanager
    def start(*flags, env=None, **options):
        with connected(server_build, "--cache-disk", tmp_path, "--metrics", *flags, env=env, **options) as client:
            yield client
            if not client.server.http.is_closed:
                client.server.stop()

    return start
