"""Reports of a check as JSON, JUnit XML, Markdown and HTML."""

import html
import io
import json
from dataclasses import asdict
from math import inf

from llamaroll.checks.driver.suite import Row
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.report.summary import SYMBOLS, Summary, explain, printable, script

FORMAT = 1


def _model_entry(row: Row) -> dict[str, object]:
    measured = asdict(row.facts.calibration) if row.facts else {}
    return {
        "model": row.model.name,
        "architecture": row.model.architecture,
        "not_checked": row.not_checked or None,
        "window": row.facts.window if row.facts else None,
        "replay": row.facts.replay if row.facts else None,
        **{name: None if value == inf else value for name, value in measured.items()},
    }


def as_json(summary: Summary, **more: object) -> str:
    results = summary.results
    cells = [
        {
            "model": row.model.name,
            "scenario": scenario.name,
            "verdict": cell.verdict,
            "detail": explain(scenario, cell.worst) if cell.worst.detail else None,
            "command": summary.rerun(scenario, [row]),
            "fixes": summary.fixes(scenario, [row]) if cell.verdict.failed else [],
        }
        for row in results.rows
        for scenario in results.scenarios
        if (cell := row.cells.get(scenario.name))
    ]
    report = {
        "format": FORMAT,
        "holds": results.exit_status == 0,
        "build": {"base": results.build.base, "patches": results.build.patches, "lib_dir": str(results.build.lib_dir)},
        "placement": results.site.as_json(),
        "counts": summary.counts,
        "models": [_model_entry(row) for row in results.rows],
        "results": cells,
        "notes": summary.notes,
    }
    return json.dumps(report | more, indent=2)


def as_junit(summary: Summary) -> bytes:
    import junitparser

    xml = junitparser.JUnitXml(summary.title)
    for row in summary.results.rows:
        name = printable(row.model.name)
        suite = junitparser.TestSuite(name)
        if row.not_checked:
            case = junitparser.TestCase("load", name)
            case.result = [junitparser.Skipped(printable(f"not checked: {row.not_checked}"))]
            suite.add_testcase(case)
        for scenario in summary.results.scenarios:
            if not (cell := row.cells.get(scenario.name)):
                continue
            case = junitparser.TestCase(printable(scenario.name), name)
            if cell.verdict in (Verdict.NO_REPLAY, Verdict.NO_ROLLBACK, Verdict.NOT_CHECKED):
                reason = explain(scenario, cell.worst) if cell.worst.detail else str(cell.verdict)
                case.result = [junitparser.Skipped(reason)]
            elif cell.verdict is not Verdict.EXACT:
                kind = junitparser.Failure if cell.verdict.failed else junitparser.Error
                result = kind(explain(scenario, cell.worst), str(cell.verdict))
                result.text = f"{script(scenario)}\n{summary.rerun(scenario, [row])}"
                case.result = [result]
            suite.add_testcase(case)
        xml.add_testsuite(suite)
    xml.update_statistics()
    out = io.BytesIO()
    xml.write(out, pretty=True)
    return out.getvalue()


def literal(text: str) -> str:
    """Format text as inline code. Punctuation becomes HTML entities, so that Markdown cannot take it for markup."""
    return (
        "<code>" + "".join(c if c.isalnum() or c in " -:;,." else f"&#{ord(c)};" for c in printable(text)) + "</code>"
    )


def as_markdown(summary: Summary) -> str:
    lines = [f"### llamaroll: {html.escape(summary.title)}", "", f"**{summary.conclusion}**", ""]
    lines += [f"| model | {' | '.join(Verdict)} |", "|---" + "|--:" * len(Verdict) + "|"]
    for row in summary.results.rows:
        if not row.not_checked:
            verdicts = [cell.verdict for cell in row.cells.values()]
            lines.append(f"| {literal(row.model.name)} | {' | '.join(str(verdicts.count(v) or '') for v in Verdict)} |")
    return "\n".join([*lines, *markdown_details(summary)]) + "\n"


def markdown_details(summary: Summary) -> list[str]:
    """Returns the lines on each scenario that did not pass, and the notes."""
    lines = []
    for trouble in summary.troubles:
        lines += ["", f"<details><summary>{literal(trouble.scenario.name)}</summary>", ""]
        lines += [f"Steps: {literal(script(trouble.scenario))}", "", f"Again: {literal(trouble.command)}", ""]
        lines += [f"- {literal(f'{name}: {what}')}" for name, what in trouble.models]
        lines += [f"- Fix: {literal(fix)}" for fix in trouble.fixes] + ["", "</details>"]
    return [*lines, "", *(f"- {literal(note)}" for note in summary.notes)]


def as_html(summary: Summary) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llamaroll.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
    )
    page = environment.get_template("page.html")
    return page.render(summary=summary, results=summary.results, symbols=SYMBOLS, script=script, explain=explain)
