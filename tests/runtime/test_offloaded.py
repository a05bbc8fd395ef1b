"""What Python chooses for a model on a GPU. An RPC server with the traits of a card stands in for one."""

import subprocess
import sys

import pytest

from llamaroll.checks.server.gpus import VULKAN
from llamaroll.harness import llama_server, rpc, server_models

PROGRAM = """
import dataclasses, functools, pathlib, sys, llamaroll
from llamaroll.build.result import Build
from llamaroll.native import library, model
from llamaroll.native.pace import Pace

folder, server, path, layers = sys.argv[1:]
library.Library.load(dataclasses.replace(Build.at(pathlib.Path(folder)), backend="rpc"))
model.Model = functools.partial(model.Model, rpc_server=server)
with llamaroll.load(path, gpu_layers=int(layers)) as loaded:
    print(loaded.context().mode, Pace(loaded._weights.native, drafting=0, window=0).record.cost_token)
"""


@pytest.mark.parametrize(
    ("card", "name", "layers", "chosen"),
    [
        ({}, "qwen35", -1, "replay 0.015"),
        ({}, "qwen35moe", 4, "replay 0.07"),
        ({}, "qwen35moe", 3, "replay 0.2"),
        (VULKAN, "qwen35", -1, "snapshots 0.015"),
    ],
)
def test_the_mode_and_the_price_of_a_draft_token(server_build, card, name, layers, chosen):
    path = server_models.model(server_build, name, "target")
    with rpc.Server(server_build, env=llama_server.spy(server_build) | card) as server:
        command = [sys.executable, "-c", PROGRAM, server_build.folder, server.endpoint, path, str(layers)]
        assert subprocess.check_output(command, text=True).strip() == chosen
