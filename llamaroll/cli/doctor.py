"""The doctor command."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.checks.driver import diagnosis
from llamaroll.cli import advice, server_settings
from llamaroll.cli.common import chooses_library, json_option, program
from llamaroll.cli.fitting import within_memory
from llamaroll.harness import pool, tested
from llamaroll.models import header, hub
from llamaroll.report import doctor as page
from llamaroll.report.summary import Summary, printable
from llamaroll.source import bases


def _check_stock(choice: Choice, architecture: str) -> Summary | str:
    """Checks the architecture on stock, or returns why it cannot. The verdict on the user's model stands either way."""
    if not diagnosis.has_test_model(architecture, bases.get(choice.base).version):
        return f"there is no test model of the architecture {architecture}."
    # With the same settings, the two builds share their object files.
    settings = Choice(backend=choice.backend, define=choice.define, quick_build=choice.quick_build)
    stock = replace(settings, base=choice.base, stock=True, sdist=choice.sdist)
    try:
        build = stock.build()
        with progress("Checking stock") as report:
            results = diagnosis.check_test_model(build, architecture, report)
    except (LlamarollError, OSError) as error:
        return str(error)
    return Summary(results, [program(), "check", *stock.words()])


@click.command()
@click.argument("model")
@chooses_library(foreign=True)
@click.option("--file", help="The GGUF in MODEL, if that is a Hugging Face repository.")
@click.option("--revision", help="That repository's branch, tag or commit.")
@click.option("--quick", is_flag=True, help="Leave out stock's bugs, which need a build of stock.")
@json_option
def doctor(choice: Choice, model: str, file: str | None, revision: str | None, quick: bool, as_json: bool) -> int:
    """Tell whether MODEL, a GGUF, rolls back exactly, and how to serve it."""

    def say(lines: Iterable[str]) -> None:
        if not as_json:
            click.echo("\n".join(lines))

    if revision and not file:
        raise LlamarollError("--revision is for a download. Add --file, or leave it out.")
    path = hub.download_model(model, file, revision) if file else Path(model).expanduser()
    architecture, paths = header.architecture_of(path), header.files_of(path)
    say([printable(f"{path.name}: {architecture}" + f", in {len(paths)} files" * (len(paths) > 1))])
    served = with_gpu(choice).or_better()
    checked = served if choice.backend else within_memory(served, path)
    build = checked.build()
    [mine] = tested.models(build, files=[path], placement=checked.placement)
    with closing(pool.Worker(build, tested.limits([mine])[1])) as worker:
        modes = diagnosis.modes(worker, mine)
    say([printable(f"Library: {build.title}"), f"Modes: {', '.join(mode.name for mode in modes)}"])
    say(page.memory(modes))

    with progress("Checking") as report:
        core = Summary(diagnosis.check_core(build, mine, modes, report), [program(), "check", *checked.words()])
    say(page.verdict(core))
    stock = "--quick leaves it out." if quick else _check_stock(choice, architecture)
    if not quick:
        say(page.stock_bugs(stock))

    status = core.results.exit_status
    given = server_settings.given()
    drafts = advice.drafts(served, build, path, given)
    flags = [*advice.origin_flags(build, given), *drafts.flags]
    command = None if status == 1 else page.server_command(program(), served, paths[0], flags)
    how = ["Serve it with:", printable(f"  {command}"), *drafts.notes()]
    how += [f"The same bits are off, since {drafts.cause}."] if drafts.cause else []
    say(["", *how] if command else ["", "Do not serve it with this library."])
    if as_json:
        click.echo(page.as_json(paths, modes, core, stock, command, drafts.option, drafts.cause))
    return status
