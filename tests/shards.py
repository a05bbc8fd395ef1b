"""Shares the slow tests out by the builds and the programs that they need. The workflow slow.yml runs each shard."""

WHOLE_PROOF = "checks/proof/test_prove.py::test_every_patch_is_proved_and_every_fault_caught"
STARTS = {
    "library": [""],
    "server": [
        "bench/",
        "checks/server/",
        "cli/test_serve.py",
        "patches/test_disk_files.py",
        "patches/test_upstream_server.py",
        "test_gpu_check.py",
    ],
    "cuda": ["build/test_cuda.py", "patches/test_cuda_kernel.py"],
    "second-base": [
        "checks/server/test_speculation.py::test_the_mtp_depth_in_the_server",
        "checks/server/test_speculation.py::test_the_whole_table_of_the_mtp_depth",
        "patches/test_contract.py::test_the_contract_holds_on_the_second_base",
        "patches/test_contract.py::test_an_unpacked_release_is_checked_as_it_is",
        "patches/test_upstream.py::test_recurrent_state_rollback_on_the_second_base",
        "runtime/test_chat_path.py::test_nor_does_it_on_the_second_base",
    ],
    "variants": [
        "build/test_builder.py::test_the_tools_run_from_a_copy",
        "checks/proof/",
        "checks/server/test_speculation.py::test_the_fixes_alone_survive",
        "cli/test_running.py::test_a_tool_is_built_and_run",
        "cli/test_serve.py::test_run_builds_any_tool",
        "compat/test_drop_in.py::test_the_vision_library_is_built",
        "models/test_smollm.py::test_the_talking_hybrid_needs_the_fork_fix",
        "patches/test_replay.py::test_the_kernels_round_as_the_ops_do",
        "source/test_series.py",
        "test_project.py::test_with_a_baseline",
    ],
    "faults": [
        "checks/server/test_speculation.py::test_refused_rewinds_cost_time",
        "patches/test_contract.py::test_the_default_check_catches_each_planted_fault",
        "patches/test_replay.py::test_wrong_arithmetic_in_a_kernel",
    ],
    "fuzz": ["checks/fuzz/", "checks/server/test_fuzzed_server.py"],
    "upstream": ["checks/upstream/", "patches/test_upstream.py"],
    "backends": ["checks/driver/test_backends.py", "cli/test_serve.py::test_on_a_gpu"],
    "packages": ["test_install.py", "test_wheel.py"],
    "proof": [WHOLE_PROOF],
    "proof-second-base": [f"{WHOLE_PROOF}[0.3.35"],
}
"""How the ids of each shard's tests start, after `tests/`."""


def of(test_id):
    """The longest start decides, so every test has exactly one shard."""
    name = test_id.removeprefix("tests/")
    return max((len(start), shard) for shard, starts in STARTS.items() for start in starts if name.startswith(start))[1]
