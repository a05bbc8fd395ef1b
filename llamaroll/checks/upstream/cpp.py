"""Writes a plan as a case of upstream's test-llama-context, and adds cases to that program's files."""

import json
import re
import textwrap
from dataclasses import dataclass

from llamaroll._errors import LlamarollError
from llamaroll.checks.scenario import steps
from llamaroll.checks.upstream.planning import Plan, sequences_of
from llamaroll.checks.upstream.rehearsal import Answer, Piece
from llamaroll.models.architectures import RECURRENT

_PROCESS = "llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get())"
_STATE_FILE = "mr.params.out_file.c_str()"


@dataclass(frozen=True)
class Case:
    file: str
    """The file of the harness that it belongs in."""
    struct: str
    text: str


def case(name: str, subject: str, plan: Plan) -> Case:
    """`subject` is that of the fix."""
    recurrent = plan.architecture in RECURRENT
    struct = "case_" + re.sub(r"\W", "_", name)
    members = []
    if recurrent:
        members += ["test_group group() const override { return TEST_GROUP_RS; }"]
        members += ["bool uses_fill() const override { return false; }"]
    architecture = json.dumps(plan.architecture)
    members += [
        f"const char * name() const override {{ return {json.dumps(name)}; }}",
        _block("const char * description() const override", [f"return {json.dumps(subject.split(' : ')[-1])};"]),
        _block(
            "std::string skip_reason(model_run & mr) const override",
            [
                "char arch[64] = {};",
                'llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));',
                f'return std::string(arch) == {architecture} ? "" : "requires {plan.architecture}";',
            ],
        ),
        _block("case_result run(model_run & mr) const override", ["\n\n".join(map("\n".join, _paragraphs(plan)))]),
    ]
    text = _block(f"struct {struct} : ctx_test", ["\n\n".join(members)]) + ";\n"
    return Case(f"tests/llama-context/cases-{'rs' if recurrent else 'kv'}.cpp", struct, text)


def added(source: str, new: Case) -> str:
    """Returns the text of the case's file with the case in it, as the last column of the table."""
    found = re.search(r"^std::vector<ctx_test_ptr> make_\w+_cases\(\).*?(?=\n    return cases;)", source, re.M | re.S)
    if not found:
        raise LlamarollError(f"{new.file} no longer ends in a list of cases. Adapt {__name__} to this base.")
    listed = f"{found[0]}    cases.push_back(std::make_unique<{new.struct}>());\n"
    source = f"{source[: found.start()]}{new.text}\n{listed}{source[found.end() :]}"
    if "std::filesystem" in new.text and (include := "#include <filesystem>\n") not in source:
        later = next(line for line in re.findall(r"^#include <.*\n", source, re.M) if line > include)
        source = source.replace(later, include + later, 1)
    return source


def _block(head: str, lines: list[str]) -> str:
    return f"{head} {{\n".lstrip() + textwrap.indent("\n".join(lines), "    ") + "\n}"


def _require(condition: str, message: str) -> str:
    return f"CTX_REQUIRE({condition}, {json.dumps(message)});"


def _expect(call: str, what: str, accepted: bool) -> str:
    return _require(call, f"{what} failed") if accepted else _require(f"!{call}", f"{what} was not refused")


def _paragraphs(plan: Plan) -> list[list[str]]:
    """Returns the body of the case, as groups of lines."""
    answers = plan.wanted.answers
    calls: list[list[str]] = [[]]
    declared: set[str] = set()
    for answer in answers:
        lines = _call(answer, declared)
        if len(lines) == 1 and "\n" not in lines[0]:
            calls[-1] += lines
        else:
            calls += [lines, []]
    lengths = answers[-1].lengths
    positions = [
        _require(
            f"llama_memory_seq_pos_max(mem, {seq}) == {lengths[seq] - 1}",
            f"seq {seq} does not end at position {lengths[seq] - 1}" if lengths[seq] else f"seq {seq} is not empty",
        )
        for seq in sorted(sequences_of(plan.script))
    ]
    return [
        ["const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));"],
        _options(plan),
        ["llama_context_ptr ctx = mr.ctx(opts);", _require("ctx", "failed to create the context")],
        ["llama_memory_t mem = llama_get_memory(ctx.get());"],
        *filter(None, calls),
        positions,
        *_closing(plan),
        ["return case_result::pass();"],
    ]


def _options(plan: Plan) -> list[str]:
    settings = plan.settings
    cache = "Q8_0" if settings.quantized else "F16" if settings.flash else "F32"
    options = {
        "n_ctx": settings.length * settings.sequences,
        "n_batch": settings.batch,
        "n_ubatch": settings.ubatch,
        "n_seq_max": settings.sequences,
        **({"n_rs_seq": settings.window} if settings.window and plan.architecture in RECURRENT else {}),
        "kv_unified": int(settings.unified),
        "fa": f"LLAMA_FLASH_ATTN_TYPE_{'DISABLED' if cache == 'F32' else 'ENABLED'}",
        "type_k": f"GGML_TYPE_{cache}",
        "type_v": f"GGML_TYPE_{cache}",
    }
    return ["ctx_opts opts;", *(f"opts.{name:<10} = {value};" for name, value in options.items())]


def _closing(plan: Plan) -> list[list[str]]:
    seq, held = plan.wanted.witness, plan.wanted.held
    token = f"const llama_token token = gen_token(n_vocab, {held.text}, {held.length});"
    last = _require(f"decode_one(ctx.get(), token, {held.length}, {seq})", f"seq {seq} cannot continue")
    if not plan.compares_logits:
        return [[token, last]]
    reference = [f"decode_gen(ref.get(), n_vocab, {held.text}, {span.start}, {span.stop})" for span in held.spans]
    reference.append(f"decode_one(ref.get(), token, {held.length}, {held.text})")
    logits = "llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1)"
    return [
        [f"// seq {seq} must continue like a fresh context with the same tokens", token, last],
        [
            "llama_context_ptr ref = mr.ctx(opts);",
            _require("ref", "failed to create the reference context"),
            *(_require(call, "the reference decode failed") for call in reference),
        ],
        [
            f"const double nmse = compare_logits({logits}, n_vocab).nmse();",
            f'CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq {seq}, nmse " + std::to_string(nmse));',
        ],
    ]


def _call(answer: Answer, declared: set[str]) -> list[str]:
    """`declared` collects the variables that hold saved states."""
    match step := answer.step:
        case steps.Decode():
            return _decode(step, answer)
        case steps.Rewind(seq):
            call = f"llama_memory_seq_rm(mem, {seq}, {answer.position}, -1)"
            return [_expect(call, f"the rollback of seq {seq}", answer.accepted)]
        case steps.Remove(seq, start, stop):
            call = f"llama_memory_seq_rm(mem, {seq}, {start}, {stop})"
            return [_expect(call, f"removing [{start}, {stop}) of seq {seq}", answer.accepted)]
        case steps.Drop(seq):
            what = "removing all seqs" if seq == steps.ALL else f"removing seq {seq}"
            return [_expect(f"llama_memory_seq_rm(mem, {seq}, -1, -1)", what, answer.accepted)]
        case steps.Keep(seq):
            return [f"llama_memory_seq_keep(mem, {seq});"]
        case steps.Shift(seq, start, by):
            return [f"llama_memory_seq_add(mem, {seq}, {start}, -1, {by});"]
        case steps.Divide(seq, start, by):
            return [f"llama_memory_seq_div(mem, {seq}, {start}, -1, {by});"]
        case steps.Fork(source, destination, first):
            return [f"llama_memory_seq_cp(mem, {source}, {destination}, {f'0, {first}' if first else '-1, -1'});"]
        case steps.Save():
            return _save(step, declared)
        case steps.Restore() if answer.saved:
            return _restore(step, answer.saved, answer.accepted)
    raise AssertionError(f"`{step}` was rehearsed, and cannot be written")


def _decode(step: steps.Decode, answer: Answer) -> list[str]:
    first, vectors = answer.pieces[0], step.chunks[0].vectors
    plain = not (vectors or step.embeddings) and step.abort_after is None
    if plain and answer.pieces == (Piece((first.text,), first.text, first.span),):
        call = f"decode_gen(ctx.get(), n_vocab, {first.text}, {first.span.start}, {first.span.stop})"
        return [_expect(call, f"the decode of seq {first.text}", answer.accepted)]
    lines = ["const std::vector<float> embd(llama_model_n_embd_inp(mr.model));", ""] * vectors
    lines.append("common_batch batch(ctx.get());")
    for piece in answer.pieces:
        loop = f"for (llama_pos pos = {piece.span.start}; pos < {piece.span.stop}; ++pos)"
        lines.append(_block(loop, _row(piece, vectors=vectors, output=step.embeddings)))
    if step.abort_after is None:
        sign, message = ("==", "the decode failed") if answer.accepted else ("!=", "the batch was not refused")
        process = [_require(f"{_PROCESS} {sign} 0", message)]
    else:
        process = [
            "",
            f"int n_nodes = {step.abort_after};",
            "llama_set_abort_callback(ctx.get(), [](void * data) { return (*(int *) data)-- <= 0; }, &n_nodes);",
            f"const int32_t res = {_PROCESS};",
            "llama_set_abort_callback(ctx.get(), nullptr, nullptr);",
            _block("if (res == 0)", ['return case_result::skip("the backend does not call the abort callback");']),
            _require("res == 2", "the decode failed before the abort"),
        ]
    if step.embeddings:
        process = ["llama_set_embeddings(ctx.get(), true);", *process, "llama_set_embeddings(ctx.get(), false);"]
    return [_block("", lines + process)]


def _row(piece: Piece, *, vectors: bool, output: bool) -> list[str]:
    wanted, (first, *others) = json.dumps(output), piece.seqs
    if not vectors:
        seqs = f"{{ {', '.join(map(str, piece.seqs))} }}" if others else first
        return [f"batch.add(gen_token(n_vocab, {piece.text}, pos), pos, {seqs}, {wanted});"]
    return [
        "const llama_pos pos_embd[] = { pos, pos, pos, 0 };",
        f"batch.add_embd({{ embd.data(), 1, embd.size() }}, pos_embd, {first}, {wanted});",
        *(f"batch.add_seq(batch.size() - 1, {seq});" for seq in others),
    ]


def _variable(how: steps.Save) -> str:
    return "state" if how.name == steps.UNNAMED else "state_" + re.sub(r"\W", "_", how.name)


def _flags(how: steps.Save) -> str:
    return "LLAMA_STATE_SEQ_FLAGS_" + ("ON_DEVICE" if how.device else "NONE")


def _save(step: steps.Save, declared: set[str]) -> list[str]:
    what = f"saving seq {step.seq} failed"
    if step.file:
        return [_require(f"llama_state_seq_save_file(ctx.get(), {_STATE_FILE}, {step.seq}, nullptr, 0) > 0", what)]
    state = _variable(step)
    lines = [f"std::vector<uint8_t> {state};"] * (state not in declared)
    declared.add(state)
    return [*lines, _require(f"get_seq_state(ctx.get(), {step.seq}, {_flags(step)}, {state})", what)]


def _restore(step: steps.Restore, how: steps.Save, accepted: bool) -> list[str]:
    what = f"restoring {'a truncated state ' * (step.cut is not None)}into seq {step.seq}"
    if how.file:
        size = f"std::filesystem::file_size(mr.params.out_file)*{step.cut}/100"
        lines = [f"std::filesystem::resize_file(mr.params.out_file, {size});", ""] * (step.cut is not None)
        load = f"llama_state_seq_load_file(ctx.get(), {_STATE_FILE}, {step.seq}, &unused, 1, &n_tokens)"
        return [_block("", [*lines, "llama_token unused;", "size_t n_tokens;", _expect(load, what, accepted)])]
    state = _variable(how)
    if step.cut is None:
        return [_expect(f"set_seq_state(ctx.get(), {step.seq}, {_flags(how)}, {state})", what, accepted)]
    size = f"{state}.size()*{step.cut}/100" if step.cut else "0"
    call = f"llama_state_seq_set_data_ext(ctx.get(), {state}.data(), {size}, {step.seq}, {_flags(how)})"
    return [_expect(call, what, accepted)]
