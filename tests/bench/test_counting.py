import support


def test_the_counts_of_stocks_graphs(stock):
    """These follow from the lists of nodes. Stock's graphs do not change with the patches."""
    library = ("--lib", stock.lib_dir, "--include", stock.include_dirs[0])
    found = support.report("count", *library, "--arch", "qwen35,nemotron_h,llama", "--window", 3)
    moves = {name: {way: each["moves"] for way, each in ways.items()} for name, ways in found["models"].items()}
    # A delta-net gathers its state, runs, and stores each result. Mamba-2's scan reads the stored state itself.
    assert moves == {
        "qwen35": {"floor": 2 + 2 + 2, "snapshots": 2 + (1 + 4) + 2 * 4},
        "nemotron_h": {"floor": 2 + 2, "snapshots": (1 + 4) + 2 * 4},
    }
    floor = found["models"]["qwen35"]["floor"]
    # The history and the state each have a gather, a use and a store. Around them are a join, the convolution's
    # activation, two norms with their scales, four nodes for the two gates, and four for the gated norm.
    assert (floor["launches"], floor["splits"], floor["state_bytes"], floor["rpc_bytes"]) == (6 + 14, 1, 4 * 4096, None)
    assert found["placement"] == {"backend": "cpu", "devices": [], "gpu_layers": 0, "kv_offload": True}


def test_the_replay_kernels_move_each_state_twice(patched):
    for ways in support.report("count")["models"].values():
        assert ways["replay"]["moves"] == 2 < ways["portable"]["moves"] < ways["snapshots"]["moves"]
        assert ways["replay"]["launches"] < ways["portable"]["launches"]


def test_a_device_that_fuses_has_three_launches_between_a_layers_products(server_build):
    found = support.report("count", "--backend", "rpc", "--quick-build", "--arch", "qwen35,nemotron_h,kimi-linear")
    launches = {name: ways["replay"]["launches"] for name, ways in found["models"].items()}
    assert launches == {"qwen35": 3, "nemotron_h": 3, "kimi-linear": 6}
