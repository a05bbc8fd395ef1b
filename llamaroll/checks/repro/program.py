"""A scenario as a C program that needs only libllama."""

import json
import re
from pathlib import Path
from typing import assert_never

from llamaroll._errors import LlamarollError
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.format import Scenario
from llamaroll.checks.scenario.steps import Step
from llamaroll.harness.site import Site

_TEMPLATE = Path(__file__).with_name("repro.c.in")
ADAPTER = "adapter.gguf"
"""The file that the program reads its LoRA adapter from, if it has an `adapter` step."""
_MEMORY = "llama_get_memory(ctx)"
_MISUSES = {
    "ask": "must_fail(has_positions({0}))",
    "decode": "must_fail(decodes_into({0}))",
    "restore": "must_fail(restores_into({0}))",
    "save": "llama_state_seq_get_size(ctx, {0})",
    "rewind": f"(llama_memory_seq_rm({_MEMORY}, {{0}}, 1, -1), cut_to_reported_lengths())",
    "drop": f"(llama_memory_seq_rm({_MEMORY}, {{0}}, -1, -1), cut_to_reported_lengths())",
    "keep": f"(llama_memory_seq_keep({_MEMORY}, {{0}}), cut_to_reported_lengths())",
    "fork-from": f"(llama_memory_seq_cp({_MEMORY}, {{0}}, 0, -1, -1), cut_to_reported_lengths())",
    "fork-to": f"llama_memory_seq_cp({_MEMORY}, 0, {{0}}, -1, -1)",
    "shift": f"llama_memory_seq_add({_MEMORY}, {{0}}, -1, -1, 1)",
    "divide": f"llama_memory_seq_div({_MEMORY}, {{0}}, -1, -1, 2)",
}
_STAND_INS = {
    "flash_attn_type": "flash_attn",
    "LLAMA_FLASH_ATTN_TYPE_ENABLED": "true",
    "LLAMA_FLASH_ATTN_TYPE_DISABLED": "false",
    "n_rs_seq": "no_perf // which is harmless to set",
    "kv_unified": "no_perf",
    "LLAMA_ROPE_TYPE_IMROPE": "LLAMA_ROPE_TYPE_MROPE",
    "LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY": "0",
    "llama_model_n_embd_inp": "llama_model_n_embd",
    "llama_model_n_embd_out": "llama_model_n_embd",
    "llama_state_seq_get_size_ext(c, seq, flags)": "llama_state_seq_get_size(c, seq)",
    "llama_state_seq_get_data_ext(c, to, n, seq, flags)": "llama_state_seq_get_data(c, to, n, seq)",
    "llama_state_seq_set_data_ext(c, from, n, seq, flags)": "llama_state_seq_set_data(c, from, n, seq)",
}


def needs_adapter(scenario: Scenario) -> bool:
    return any(isinstance(step, steps.Adapter) for step in scenario.steps)


def require_writable(scenario: Scenario) -> None:
    if any(isinstance(step, steps.Restore) and step.damage is not None for step in scenario.steps):
        raise LlamarollError(
            f"{scenario.name} damages a state, which a C program cannot repeat. Report its file instead."
        )


def program(scenario: Scenario, outcome: Outcome, *, tolerance: float, model: str, site: Site, header: str = "") -> str:
    """`outcome` is a run of the scenario: it gives the settings, and the call whose refusal broke a promise.

    With the `header` of an older llama.cpp, the program makes do without the names that it lacks.
    """
    numbers = {
        name: value for name, value in vars(outcome.settings).items() if name not in ("flash_kernel", "same_bits")
    }
    settings = {name.upper(): -1 if value is None else int(value) for name, value in numbers.items()}
    settings["MODES"] = int(outcome.settings.replay or scenario.replays_later)
    settings["ADAPTER"] = int(needs_adapter(scenario))
    settings |= {name.upper(): int(value) for name, value in site.placement.fields().items()}
    settings["SAME_BITS"] = int(tolerance == 0)
    settings["RPC"] = int(site.backend == "rpc")
    defines = [f"#define {name:<10} {value}" for name, value in (settings | {"TOLERANCE": f"{tolerance:.1e}"}).items()]
    defines += [
        f"#define {name} {other}" for name, other in _STAND_INS.items() if header and name.split("(")[0] not in header
    ]
    names = list(dict.fromkeys(step.name for step in scenario.steps if isinstance(step, steps.Save)))
    lines = [f"static struct saved saves[{len(names)}];"] * bool(names)
    for index, step in enumerate(scenario.steps):
        promised = outcome.verdict is Verdict.REFUSED and outcome.step == index
        if index not in outcome.skipped and (call := _call(step, index, names, promised)):
            lines.append(f"STEP({json.dumps(str(step))}, {call});")
    fields = {
        "TITLE": re.sub(r"[^ -\[\]-~]", " ", site.after(scenario.about or scenario.name)),
        "MODEL": re.sub(r"[^\w./-]", "?", model),
        "MODEL_STRING": json.dumps(model, ensure_ascii=False),
        "SETTINGS": "\n".join(defines),
        "STEPS": "\n".join(f"    {line}" for line in lines),
        "CLOSING_TEXT": str(steps.Chunk(0, 1).text_at(len(scenario.steps))),
    }
    return re.sub(r"@([A-Z_]+)@", lambda found: fields[found[1]], _TEMPLATE.read_text())


def _chunk(chunk: steps.Chunk, index: int) -> str:
    gap = chunk.gap or steps.Gap(0)
    fields = {"count": chunk.count, "text": chunk.text_at(index), "n_seq": len(chunk.seqs)}
    fields |= {"vectors": int(chunk.vectors), "width": chunk.width or 0, "gap": gap.size, "gap_at": gap.after}
    fields["more"] = int(chunk.more)
    given = ", ".join(f".{name} = {value}" for name, value in fields.items() if value)
    return f"{{ .seq = {{ {', '.join(map(str, chunk.seqs))} }}, {given} }}"


def _call(step: Step, index: int, names: list[str], promised: bool) -> str | None:
    must = str(promised).lower()
    match step:
        case steps.Decode(chunks, after, embeddings):
            batch = f"(struct chunk[]) {{ {', '.join(_chunk(chunk, index) for chunk in chunks)} }}"
            return f"decode({len(chunks)}, {batch}, {-1 if after is None else after}, {str(embeddings).lower()})"
        case steps.Remove(seq, start, stop):
            return f"remove_range({seq}, {start}, {stop})"
        case steps.Shift(seq, start, by) | steps.Divide(seq, start, by):
            return f"shift({seq}, {start}, {by}, {str(isinstance(step, steps.Divide)).lower()})"
        case steps.Adapter(percent):
            return f"set_adapter(ctx, adapter = {percent})"
        case steps.Misuse(call, seq):
            return _MISUSES[call].format(seq)
        case steps.Rewind(seq, count):
            return f"take_back({seq}, {count}, {must})"
        case steps.Fork(source, destination, first):
            return f"copy({source}, {destination}, {first or -1})"
        case steps.Keep(seq):
            return f"keep({seq})"
        case steps.Drop(seq):
            return f"drop({seq})"
        case steps.Clear(data):
            return f"clear({str(data).lower()})"
        case steps.Save(seq, name, partial, device, file):
            flags = ["LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY"] * partial + ["LLAMA_STATE_SEQ_FLAGS_ON_DEVICE"] * device
            path = '"repro-state.tmp"' if file else "NULL"
            return f"save(&saves[{names.index(name)}], {seq}, {' | '.join(flags) or 0}, {path})"
        case steps.Restore(seq, name, cut):
            return f"restore(&saves[{names.index(name)}], {seq}, {100 if cut is None else cut}, {must})"
        case steps.Reopen(replay, window):
            changes = [f"replay = {str(replay).lower()}"] * (replay is not None)
            changes += [f"window = {window}"] * (window is not None)
            return f"({', '.join(changes)}, reopen())" if changes else "reopen()"
        case steps.Same() | steps.Warned():
            return None  # These only look, and the program judges by logits.
        case _:
            assert_never(step)
