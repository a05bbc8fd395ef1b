"""`llamaroll send`: the folders that it writes, and how it judges a test's two runs."""

import re
import subprocess

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.options import compiler
from llamaroll.build.result import Build
from llamaroll.checks.upstream import cases, fixes, submission, verification
from llamaroll.source import apply, patch

NAMES = ["recurrent-stale-rewind", "recurrent-fork-pending", "state-truncated-file", "swa-closed-range", "no-tokenizer"]


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    out = tmp_path_factory.mktemp("sent")
    return out, {entry["name"]: entry for entry in support.report("send", *NAMES, "--out", out)["fixes"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_folders_patches_apply_to_stock_in_the_order_of_its_commands(sent, name):
    folder = sent[0] / name
    order = re.findall(r'git apply "\$HERE/(.*)"', (folder / "README.md").read_text()) or ["fix.patch"]
    assert sorted(order) == sorted(path.name for path in folder.glob("*.patch"))
    assert not apply.apply(*fixes.newest().pristine(), [patch.read(folder / file) for file in order]).conflicts
    assert all((folder / file).read_text().startswith("diff --git") for file in order)  # There is no commit message.
    assert "a/tests/" not in (folder / "fix.patch").read_text()


def test_the_report_says_what_a_fix_needs_and_why_it_has_no_test(sent):
    out, report = sent
    assert {name: entry["needs"] for name, entry in report.items() if entry["needs"]} == {
        "swa-closed-range": ["swa-evicted"]
    }
    assert [name for name, entry in report.items() if not entry["test"]] == ["no-tokenizer"]
    assert "llama-server" in report["no-tokenizer"]["no_test"]
    assert report["recurrent-fork-pending"]["test"]["case"] == "rs-cp"
    assert {entry["verified"] for entry in report.values()} == {None}
    notes = (out / "no-tokenizer/README.md").read_text()
    assert all(duty in notes for duty in submission.DUTIES)
    assert "Proved-By" not in notes


def test_a_fix_needs_the_patches_that_its_trailer_names():
    [fix] = fixes.find(fixes.newest(), ["failed-restore"])
    assert [each.name for each in fix.needs] == ["recurrent-remove-all"]


def test_a_case_is_added_to_the_list_with_what_it_includes(sent):
    text = (sent[0] / "state-truncated-file/test.patch").read_text()
    assert "+#include <filesystem>" in text
    assert "+struct case_state_truncated_file " in text
    assert "+    cases.push_back(std::make_unique<case_state_truncated_file>());" in text


def test_a_case_brings_the_helpers_that_it_uses_and_no_other(sent):
    text = (sent[0] / "recurrent-fork-pending/test.patch").read_text()
    assert re.findall(r"^\+(?:static \S+|struct|#\w+|using) (\S+?)[( \n]", text, re.M) == [
        "model_arch",
        "copy_pending_rollback",
        "case_rollback_copy",
    ]
    text = (sent[0] / "swa-closed-range/test.patch").read_text()
    assert text.index("std::string model_arch") < text.index("struct arch_test") < text.index("struct case_swa_closed")
    assert "token_span" not in text


def test_cases_in_one_file_share_their_helpers():
    both = cases.as_patch(fixes.newest(), [cases.of("fork-range"), cases.of("swa-evicted")])
    assert both.diff.count("+struct arch_test ") == 1


OWN_CASE = """static int model_arch() { return 0; }

struct case_mine : ctx_test {
    const char * name() const override { return "my-case"; }

    case_result run(model_run &) const override { return model_arch() ? case_result::fail() : case_result::pass(); }
};
"""


def test_a_case_that_does_not_include_the_helpers_is_taken_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/mine.cpp").write_text(f"// model: llama-dense\n\n{OWN_CASE}")
    monkeypatch.setattr(cases._places, "patches", lambda: tmp_path)
    assert cases.of("mine") == cases.Case("llama", "dense", OWN_CASE, "case_mine", "my-case")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in (support.ROOT / "patches/tests").glob("*.cpp")))
def test_each_case_compiles_alone_without_a_warning(tmp_path, name):
    full, case = fixes.newest(), cases.of(name)
    repo, commit = full.pristine()
    folders = ["common", "include", "ggml/include", "vendor"]
    repo("archive", "-o", tmp_path / "source.tar", commit, *folders, "src", "tests/llama-context")
    subprocess.run(["tar", "-xf", "source.tar"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply"], input=cases.as_patch(full, [case]).diff, text=True, cwd=tmp_path, check=True)
    # With -fsyntax-only, GCC would not report an unused function.
    flags = ["-std=c++17", "-S", "-Wall", "-Wextra", "-Wpedantic", "-Wmissing-declarations", "-Werror"]
    flags += [f"-isystem{folder}" for folder in folders]
    subprocess.run([*compiler("CXX"), *flags, case.file], cwd=tmp_path, check=True)


def test_each_case_belongs_to_a_fix():
    tested = {each.name for each in fixes.newest().patches if cases.of(each.name)}
    assert tested == {path.stem for path in (support.ROOT / "patches/tests").glob("*.cpp")}


def test_misuse_is_explained_and_loses_nothing(tmp_path):
    assert "Did you mean fork-range?" in support.error("send", "fork-rang", cwd=tmp_path)
    assert "not a fix" in support.error("send", "replay", cwd=tmp_path)
    (tmp_path / "upstream/fork-range").mkdir(parents=True)
    (tmp_path / "upstream/fork-range/test.patch").write_text("mine")
    assert "exists" in support.error("send", "small-ubatch", "patches/fixes/library/fork-range.patch", cwd=tmp_path)
    assert support.contents(tmp_path) == {"upstream/fork-range/test.patch": b"mine"}


PASSES = r"printf 'rs-cp  \033[1;32mOK\033[0m\n'"
FAILS = r"printf 'rs-cp  \033[1;31mFAIL\033[0m  it differs\n'; exit 1"


@pytest.mark.parametrize(
    ("before", "after", "statuses"),
    [
        (FAILS, PASSES, ("failed", "passed")),
        ("ulimit -c 0; kill -ABRT $$", PASSES, ("failed", "passed")),
        (PASSES, PASSES, ("passed", "passed")),
        (FAILS, FAILS, ("failed", "failed")),
        (FAILS, "echo 'rs-cp  SKIP  requires lfm3'", ("failed", "not run")),
        ("echo 'selected no cases'; exit 1", PASSES, ("not run", "passed")),
        (FAILS, None, ("failed", "not run")),
    ],
)
def test_only_a_failure_and_then_a_pass_verify_a_fix(tmp_path, before, after, statuses):
    """The two programs are stand-ins here. None is a fix that does not compile."""

    def build(source, options):
        fixed = source.patches[-1].name == "recurrent-fork-pending"
        if (script := after if fixed else before) is None:
            raise LlamarollError("the build failed")
        folder = tmp_path / str(fixed)
        (folder / "bin").mkdir(parents=True)
        for program, text in zip(options.programs, ("true", script), strict=True):
            (folder / "bin" / program).write_text(f"#!/bin/sh\n{text}\n")
            (folder / "bin" / program).chmod(0o755)
        (folder / "manifest.json").write_bytes((support.ROOT / "tests/data/manifest-format-1.json").read_bytes())
        return Build.at(folder)

    full = fixes.newest()
    [verdict] = verification.verify(full, fixes.find(full, ["recurrent-fork-pending"]), build)
    assert (verdict.before.status, verdict.after.status) == statuses
    assert verdict.holds == (statuses == ("failed", "passed"))


@pytest.mark.slow
def test_each_test_fails_without_its_fix_and_passes_with_it(tmp_path):
    report = support.report("send", "--verify", "--out", tmp_path)["fixes"]
    assert len([entry for entry in report if entry["verified"] and not entry["needs"]]) >= 15
