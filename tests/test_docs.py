"""The docs' code runs, their links lead somewhere, and their table is the registry's."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from gradsurgery.rules import registry
from gradsurgery.rules.table import markdown_table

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
    names = ["functional", "optimizer", "rules.registry", "testing", "variance.estimator"]
    results = [doctest.testmod(importlib.import_module(f"gradsurgery.{name}")) for name in names]
    assert all(result.attempted and not result.failed for result in results)


def test_the_rule_table_is_current():
    assert markdown_table() in text_of(ROOT / "docs/rules.md"), "run python -m gradsurgery.rules"
