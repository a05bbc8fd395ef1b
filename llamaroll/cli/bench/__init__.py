"""The bench command. It has the options of all its programs, and runs the one that they choose."""

from typing import Any

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.cli.bench import comparison, reuse, rounds, shared
from llamaroll.cli.common import chooses_library, json_option

_PROGRAMS = {
    "the rounds": rounds.program,
    "--end-to-end": comparison.end_to_end,
    "--reuse": reuse.program,
    "--trace": reuse.program,
    "--checkpoint-cost": comparison.checkpoint_cost,
    "--against-stock": comparison.against_stock,
}
_OPTIONS = {option.name: option for program in _PROGRAMS.values() for option in program.params}


@click.command(params=[*_OPTIONS.values()])
@click.option("--threads", type=click.IntRange(1), help="[default: the physical cores]")
@json_option
@chooses_library(foreign=True)
def bench(choice: Choice, threads: int | None, as_json: bool, seconds: float | None, **values: Any) -> int | None:
    """Time speculative rounds with checkpoints, snapshots and replay, against stock with rollback off."""
    given = shared.given()
    name, *others = [name for name in _PROGRAMS if name in given] or ["the rounds"]
    program = _PROGRAMS[name]
    if rivals := [other for other in others if _PROGRAMS[other] is not program]:
        raise LlamarollError(f"{name} and {rivals[0]} are separate benchmarks. Pass one of them.")
    for flag in given:
        owners = [owner for owner, each in _PROGRAMS.items() if any(flag in option.opts for option in each.params)]
        if owners and name not in owners:
            raise LlamarollError(f"{flag} belongs to {' or '.join(owners)}, not to {name}. Leave it out.")
    if program is not rounds.program and (choice.lib or choice.backend == "rpc" or choice != choice.without_offload()):
        raise LlamarollError(f"{name} runs llama-server as it is. Leave out --lib, RPC and the offload options.")
    assert program.callback
    own = {option.name: values[option.name] for option in program.params if option.name in values}
    status: int | None = program.callback(shared.Run(choice, threads or _cpus.threads(), as_json, seconds), **own)
    return status
