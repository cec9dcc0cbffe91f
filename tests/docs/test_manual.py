"""The manual says only what the product has."""

import re
from pathlib import Path

import pytest
import typer.main

from docs import make_reference
from txi_backend.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text() == make_reference.page(), "run `make docs`"


@by_page
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_source_names_only_pages_that_exist():
    sources = (file.read_text() for folder in ("txi_backend", "benchmarks") for file in (ROOT / folder).rglob("*.py"))
    named = {name for source in sources for name in re.findall(r"docs/\w+\.md", source)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_example_uses_commands_and_flags_that_exist():
    commands, unknown = typer.main.get_command(app).commands, []
    examples = [line for page in PAGES for line in re.findall(r"^(?:\$ )?txi (\w+)([^#|&\n]*)", page.read_text(), re.M)]
    for name, rest in examples:
        if (command := commands.get(name)) and not getattr(command, "commands", None):
            known = {flag for each in command.params for flag in each.opts}
            given = re.findall(r"(?<= )--?[a-z][\w-]*", re.sub(r"\$\(.*?\)| -- .*", "", rest))
            unknown += [f"txi {name} {flag}" for flag in given if flag not in known]
    assert len(examples) > 30 and unknown == []
