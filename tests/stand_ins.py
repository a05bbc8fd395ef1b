"""A pytest plugin that lets llama.cpp's server tests run offline, with their assertions as they are.

A local model stands in for each small text model that they would download. A test that needs anything else from the
network is skipped.
"""

import os
import socket

import pytest
import utils  # of llama.cpp's server tests

MODEL, ADAPTER = os.environ["STAND_IN_MODEL"], os.environ["STAND_IN_ADAPTER"]
start, resolve = utils.ServerProcess.start, socket.getaddrinfo


def local(name):
    if "stories" in name:
        return ADAPTER if "shakespeare" in name else MODEL
    pytest.skip(f"nothing stands in for {name}")


def start_locally(server, *arguments, **options):
    if server.model_url or server.mmproj_url:
        pytest.skip("the server would download a file")
    if server.model_hf_repo:
        server.model_file = local(server.model_hf_repo)
    if server.model_draft_hf_repo:
        server.model_draft = local(server.model_draft_hf_repo)
    server.model_hf_repo = server.model_hf_file = server.model_draft_hf_repo = None
    server.offline = True
    start(server, *arguments, **options)


def resolve_loopback(host, *arguments, **options):
    if host != "127.0.0.1":
        pytest.skip(f"the test would connect to {host}")
    return resolve(host, *arguments, **options)


utils.ServerPreset.load_all = lambda: None
utils.ServerProcess.start = start_locally
utils.download_file = local
socket.getaddrinfo = resolve_loopback
