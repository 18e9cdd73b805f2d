"""What the docs count, list and link to is there."""

import re
import runpy
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def test_the_counts_and_the_lists_of_releases_are_those_of_the_catalogue():
    outdated = runpy.run_path(str(PROJECT / "tools/generate_docs.py"))["outdated_pages"]()
    assert not list(outdated), "run `make docs`"


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`.*?`", "code", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


def test_the_readme_shows_a_known_defect_as_its_page_does():
    readme, page = ((PROJECT / name).read_text() for name in ("README.md", "docs/known-defects.md"))
    script, console = re.search(r"```python\n(.*?)```\n\n```console\n(.*?)```", readme, re.DOTALL).groups()
    assert f"{script}```\n\n```console\n{console}" in page
