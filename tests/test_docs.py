"""The README's commands, and the links between the pages."""

import re

import support

from llamaroll.source import recipe

README = support.ROOT / "README.md"


def test_ci_runs_the_test_command_of_the_readmes_first_screen():
    commands = re.findall(r"(?m)^    (\S.*?) +#", README.read_text().partition("\n## ")[0])
    assert commands == ["scripts/llamaroll check", "scripts/test"]
    assert commands[1] in (support.ROOT / ".ci/run").read_text().splitlines()


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*support.ROOT.glob("*.md"), *support.ROOT.glob("docs/*.md"), *support.ROOT.glob("patches/*/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not target.exists() or anchor not in {"", *anchors}:
                broken.append(f"{page.relative_to(support.ROOT)}: {name}#{anchor}")
    assert broken == []


def test_we_have_the_page_that_the_tools_send_users_to():
    tree = recipe.choose(stock=True).tree()
    [page] = set(re.findall(r"consult (\S+\.md)", tree.repo("show", f"{tree.id}:common/arg.cpp")))
    assert "no usable GPU found" in (support.ROOT / page).read_text()
