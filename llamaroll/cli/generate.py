"""The generate command."""

import json
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.cli.common import FILE, chooses_library, json_option

if TYPE_CHECKING:
    import llamaroll

_MTP_DEPTH = 3
_CUTS = {
    "max_tokens": "it reached --max-tokens",
    "full": "the context is full",
    "rejected": "no text was found without what --ban rules out",
}


def _json_file(_: click.Context, __: click.Parameter, path: Path | None) -> object:
    try:
        return json.loads(path.read_bytes()) if path else None
    except (ValueError, RecursionError) as error:
        raise LlamarollError(f"{path} is not JSON ({error}). Mend the file.") from None


def _text_file(_: click.Context, __: click.Parameter, path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except UnicodeDecodeError:
        raise LlamarollError(f"{path} is not UTF-8. Save it in that encoding.") from None


def _biases(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise LlamarollError("--logit-bias takes a token and a number. Write it like 15=-2.5.") from None


def _variables(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not (name and equals):
            raise LlamarollError("--variable takes a name and a value. Write it like enable_thinking=false.")
        found[name] = value
        with suppress(ValueError):
            found[name] = json.loads(value)
    return found


@click.command()
@click.argument("model")
@click.argument("prompt")
@chooses_library(foreign=False)
@click.option("--file", help="The GGUF in MODEL, if that is a Hugging Face repository.")
@click.option("--revision", help="With --file, the branch, tag or commit to download from.  [default: the main branch]")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the model's template.")
@click.option("--tools", type=FILE, callback=_json_file, help="With --chat, a JSON list of tools in OpenAI's format.")
@click.option(
    "--variable",
    "variables",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_variables,
    help="With --chat, a variable of the template. VALUE is JSON, or else text.",
)
@click.option("--schema", type=FILE, callback=_json_file, help="A JSON schema that the text must follow.")
@click.option("--grammar", type=FILE, callback=_text_file, help="A GBNF grammar that the text must follow.")
@click.option("--regex", help="A regular expression that the whole text must match.")
@click.option("--choice", "choices", multiple=True, help="A text that the model may choose. Repeat it for each.")
@click.option(
    "--draft", metavar="lookup|mtp|FILE", help="Draft by prompt lookup, the model's MTP head, or a small model."
)
@click.option("--depth", type=int, help="Tokens per draft.  [default: what pays]")
@click.option("-n", "--max-tokens", type=int, help="[default: no limit for a chat, a schema or choices, else 256]")
@click.option("--stop", multiple=True, help="End before this text.")
@click.option("--ban", multiple=True, help="Go back and sample again when this text appears.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=int, default=0, help="[default: all]")
@click.option("--top-p", type=float, default=1.0, show_default=True)
@click.option("--min-p", type=float, default=0.0, show_default=True)
@click.option("--repeat-penalty", type=float, default=1.0, show_default=True)
@click.option("--frequency-penalty", type=float, default=0.0, show_default=True)
@click.option("--presence-penalty", type=float, default=0.0, show_default=True)
@click.option("--penalty-window", type=int, default=64, show_default=True, help="How many last tokens are penalized.")
@click.option("--logit-bias", metavar="TOKEN=NUMBER", multiple=True, callback=_biases, help="Add to a token's logit.")
@click.option("--logprobs", type=int, metavar="N", help="With --json, give log-probabilities and N alternatives.")
@click.option("--seed", type=int)
@click.option("--threads", type=int, help="[default: the physical cores]")
@click.option("--gpu-layers", type=int, help="[default: 0, or all with a GPU backend]")
@json_option
def generate(
    choice: Choice,
    model: str,
    prompt: str,
    file: str | None,
    revision: str | None,
    chat: bool,
    tools: Any,
    variables: dict[str, object],
    draft: str | None,
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue PROMPT with MODEL, a GGUF. A PROMPT of - is read from standard input."""
    import llamaroll
    from llamaroll.cli.fitting import within_memory
    from llamaroll.models import header, hub
    from llamaroll.runtime.generate.options import CheckedOptions, Options

    options["choices"] = options["choices"] or None
    if options["max_tokens"] is None:
        del options["max_tokens"]
    constrained = CheckedOptions(Options(**options)).constrained  # type: ignore[typeddict-item]
    if (tools is not None or variables) and not chat:
        raise LlamarollError("--tools and --variable are for the model's template. Add --chat.")
    if options["logprobs"] is not None and not as_json:
        raise LlamarollError("--logprobs are printed as JSON. Add --json.")
    if revision and not file:
        raise LlamarollError("--revision is for a download. Name a repository as MODEL, and add --file.")
    kind = (draft or "").lower()
    if draft and kind not in ("lookup", "mtp"):
        header.architecture_of(Path(draft))
    if not file:
        header.architecture_of(Path(model))
    if choice.stock:
        raise LlamarollError("generating needs the patches, to be exact. Leave out --stock.")
    path = hub.download_model(model, file, revision) if file else Path(model)
    choice = choice if choice.backend else within_memory(with_gpu(choice), path)
    how: dict[str, Any] = {
        "build": choice.build().folder,
        "gpu_layers": choice.placement.gpu_layers,
        "threads": threads,
    }
    prompt = sys.stdin.read() if prompt == "-" else prompt
    with ExitStack() as stack:
        mtp = (options["depth"] or _MTP_DEPTH) if kind == "mtp" else 0
        target = stack.enter_context(llamaroll.load(path, mtp_depth=mtp, **how))
        if kind == "mtp":
            options["draft"] = kind
        elif kind == "lookup":
            options["draft"] = llamaroll.PromptLookup()
        elif draft:
            options["draft"] = llamaroll.DraftModel(stack.enter_context(llamaroll.load(draft, **how)))
        bar = stack.enter_context(ExitStack())
        report = bar.enter_context(progress("Reading the prompt"))
        options["progress"] = lambda done, total: report(done, total) if done < total else bar.close()
        if chat:
            reply: llamaroll.Generation = target.chat([prompt], tools=tools, variables=variables, **options)
        else:
            reply = target.generate(prompt, **options)
        for piece in reply:
            if not as_json:
                click.echo(piece, nl=False)
    _report(reply, options, as_json=as_json)
    if cause := _CUTS.get(str(reply.finish)):
        click.echo(f"The text was cut short, because {cause}.", err=True)
        if constrained or reply.finish == "rejected" or (chat and not reply.text):
            sys.exit(1)


def _report(reply: "llamaroll.Generation", options: dict[str, Any], *, as_json: bool) -> None:
    from llamaroll import Reply, SchemaError

    counts = reply.statistics
    calls = [asdict(call) for call in reply.tool_calls] if isinstance(reply, Reply) else []
    if as_json:
        found: dict[str, object] = {"format": 1, "text": reply.text, "finish": reply.finish}
        found["statistics"] = vars(counts) | {"tokens_per_second": counts.tokens_per_second}
        if isinstance(reply, Reply):
            found |= {"reasoning": reply.reasoning, "tool_calls": calls}
        if options["schema"] is not None:
            with suppress(SchemaError):
                found["value"] = reply.read_value()
        if options["logprobs"] is not None:
            found["logprobs"] = [asdict(each) for each in reply.logprobs]
        click.echo(json.dumps(found, indent=2))
    else:
        click.echo()
        for call in calls:
            click.echo(json.dumps(call, ensure_ascii=False))
        drafts = f", {counts.accepted} of {counts.drafted} drafted tokens accepted" * ("draft" in options)
        click.echo(f"{counts.tokens} tokens, {counts.tokens_per_second:.1f} a second{drafts}", err=True)
