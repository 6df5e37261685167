"""The docs' code runs, their links lead somewhere, and their table is the registry's."""

import doctest
import re
import sys
from pathlib import Path

import pytest

import gradsurgery.testing  # noqa: F401
from gradsurgery.rules import registry
from gradsurgery.rules.__main__ import markdown_table

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def text_of(page):
    return page.read_text(encoding="utf-8")


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))


@pytest.mark.parametrize("page", list(filter(samples_of, PAGES)), ids=lambda page: page.name)
def test_code_samples_run(page):
    namespace = {"__name__": "__main__"}
    for sample in samples_of(page):
        exec(compile(sample, page, "exec", dont_inherit=True), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(linked), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_docstring_examples():
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] == "gradsurgery"]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted > 0 for result in results) >= 6
    assert not any(result.failed for result in results)


def test_the_rule_table_is_current():
    assert markdown_table() in text_of(ROOT / "docs/rules.md"), "run python -m gradsurgery.rules"
