"""The generate command."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from llamaroll._errors import LlamarollError
from llamaroll.cli.common import Choice, chooses_library, json_option


@click.command()
@click.argument("model")
@click.argument("prompt")
@chooses_library(foreign=False)
@click.option("--file", help="The GGUF in MODEL, if that is a Hugging Face repository.")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the model's template.")
@click.option("--draft", metavar="lookup|FILE", help="Draft by prompt lookup, or with a small model.")
@click.option("--depth", type=int, help="Tokens per draft.  [default: what pays]")
@click.option("-n", "--max-tokens", type=int, default=256, show_default=True)
@click.option("--stop", multiple=True, help="End before this text.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=int, default=0, help="[default: all]")
@click.option("--top-p", type=float, default=1.0, show_default=True)
@click.option("--min-p", type=float, default=0.0, show_default=True)
@click.option("--seed", type=int)
@click.option("--threads", type=int, help="[default: all cores]")
@click.option("--gpu-layers", type=int, help="[default: 0, or all with a GPU backend]")
@json_option
def generate(
    choice: Choice,
    model: str,
    prompt: str,
    file: str | None,
    chat: bool,
    draft: str | None,
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue PROMPT with MODEL, a GGUF. A PROMPT of - is read from standard input."""
    from contextlib import ExitStack

    import llamaroll
    from llamaroll.models import header
    from llamaroll.runtime.options import Options, Plan

    Plan(Options(**options))  # type: ignore[typeddict-item]
    if draft and draft.lower() != "lookup":
        header.architecture_of(Path(draft))
    if not file:
        header.architecture_of(Path(model))
    if choice.stock:
        raise LlamarollError("generating needs the patches, to be exact. Leave out --stock.")
    how: dict[str, Any] = {"build": choice.build().folder, "gpu_layers": choice.layers, "threads": threads}
    prompt = sys.stdin.read() if prompt == "-" else prompt
    with ExitStack() as stack:
        target = stack.enter_context(llamaroll.load(model, file, **how))
        if draft and draft.lower() == "lookup":
            options["draft"] = llamaroll.PromptLookup()
        elif draft:
            options["draft"] = llamaroll.DraftModel(stack.enter_context(llamaroll.load(draft, **how)))
        reply = (
            target.chat([{"role": "user", "content": prompt}], **options)
            if chat
            else target.generate(prompt, **options)
        )
        for piece in reply:
            if not as_json:
                click.echo(piece, nl=False)
    counts = reply.statistics
    if as_json:
        statistics = vars(counts) | {"tokens_per_second": counts.tokens_per_second}
        click.echo(
            json.dumps({"format": 1, "text": reply.text, "finish": reply.finish, "statistics": statistics}, indent=2)
        )
    else:
        drafts = f", {counts.accepted} of {counts.drafted} drafted tokens accepted" * bool(draft)
        click.echo()
        click.echo(f"{counts.tokens} tokens, {counts.tokens_per_second:.1f} a second{drafts}", err=True)


COMMANDS = (generate,)
