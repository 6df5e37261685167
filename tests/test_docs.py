"""The manual is short, and its code runs. `make docs` checks its links and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import torch

from docs import reference_pages
from gradsurgery import ReconciledOptimizer, VarianceSplit, rules
from gradsurgery.rules import registry
from gradsurgery.rules.__main__ import markdown_table
from gradsurgery_integrations import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
SOURCES = {
    ".".join(file.relative_to(parent).with_suffix("").parts).removesuffix(".__init__"): file
    for parent in (ROOT, ROOT / "integrations")
    for file in sorted(parent.glob("gradsurgery*/**/*.py"))
}


def text_of(file):
    return file.read_text(encoding="utf-8")


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))


def test_the_manual_has_at_most_12000_words():
    words = {str(page.relative_to(ROOT)): len(text_of(page).split()) for page in PAGES}
    assert sum(words.values()) <= 12_000, words


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_code_samples_run(page):
    namespace = {"__name__": "__main__"}
    for sample in blocks_of(page):
        exec(compile(sample, page, "exec", dont_inherit=True), namespace)


@pytest.mark.parametrize("module", [name for name in SOURCES if ">>> " in text_of(SOURCES[name])])
def test_docstring_examples(module):
    result = doctest.testmod(importlib.import_module(module))
    assert result.attempted
    assert not result.failed


class TwoTasks(torch.nn.Linear):
    def forward(self, batch):
        return dict(zip("ab", super().forward(batch).square().mean(0), strict=True))


@pytest.mark.parametrize("without", ["+", "-"])
def test_the_readmes_loop_trains_before_and_after_its_change(without):
    (diff,) = blocks_of(ROOT / "README.md", "diff")
    model, batch = TwoTasks(3, 2), torch.ones(4, 3)
    before = sum(model(batch).values())
    namespace = {"torch": torch, "model": model, "loader": [batch] * 5}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[0] != without), namespace)
    assert sum(model(batch).values()) < before
    assert isinstance(namespace["opt"], ReconciledOptimizer) == (without == "-")


def test_the_manuals_commands_have_valid_flags(monkeypatch):
    parsed = []
    for name, (class_name, _) in cli.COMMANDS.items():
        command = pkgutil.resolve_name(f"{cli.__name__}.{name}:{class_name}")
        monkeypatch.setattr(command, "run", lambda self: parsed.append(self))
    console = "".join(block for page in PAGES for block in blocks_of(page, "console"))
    lines = re.findall(r"^gradsurgery (.*)", console.replace("\\\n", " "), re.MULTILINE)
    for line in lines:
        assert cli.main(shlex.split(line, comments=True)) == 0, line
    assert len(parsed) == len(lines) > 0


def test_every_name_that_the_manual_imports_is_in_the_reference():
    imports = re.findall(
        r"from (gradsurgery[\w.]*) import (\w+(?:, \w+)*)", "".join(map(text_of, PAGES))
    )
    shown = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    listed = {
        name for each in reference_pages.MODULES for name in reference_pages.public_names(each)
    }
    assert "gradsurgery.ReconciledOptimizer" in shown
    assert shown <= listed


def test_every_package_that_declares_public_names_has_a_page():
    declaring = {name for name, file in SOURCES.items() if "\n__all__ = " in text_of(file)}
    public = {name for name in declaring if name.count(".") <= 1 and "._" not in name}
    assert "gradsurgery.rules" in public
    assert public <= set(reference_pages.MODULES)


def test_a_function_property_or_constant_without_a_docstring_is_found(monkeypatch):
    monkeypatch.setattr(rules.make_rule, "__doc__", None)
    monkeypatch.setattr(VarianceSplit, "verdict", property(lambda self: ""))
    monkeypatch.setattr(rules, "LIMIT", 3, raising=False)
    monkeypatch.setattr(rules, "__all__", ["SCOPES", "LIMIT"])
    assert list(reference_pages.undocumented("gradsurgery")) == [
        "gradsurgery.VarianceSplit.verdict",
        "gradsurgery.make_rule",
    ]
    assert list(reference_pages.undocumented("gradsurgery.rules")) == ["gradsurgery.rules.LIMIT"]


def test_the_rule_table_is_current_and_prints_on_any_console():
    assert markdown_table() in text_of(ROOT / "docs/rules.md"), "run python -m gradsurgery.rules"
    assert markdown_table().isascii()
