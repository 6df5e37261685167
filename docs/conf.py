"""The site: the repository's Markdown as it is, and a reference made from the docstrings."""

import re
import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util import logging

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent))

from docs import reference_pages  # noqa: E402

NAVIGATION = {
    "Start": ["docs/3dgs-repos", "docs/several-losses", "docs/photos"],
    "Guides": ["docs/rules", "docs/frameworks", "docs/scenes", "docs/training", "docs/sharing"],
    "Evidence": ["docs/results", "docs/recipe", "docs/study"],
    "Look up": ["docs/reference", "docs/glossary", "examples/README", "CHANGELOG", "CONTRIBUTING"],
}

project = html_title = "gradsurgery"
root_doc = "README"
include_patterns = ["*.md", "docs/**", "examples/*.md"]
exclude_patterns = [".*", "build", "results"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
smartquotes = False  # which would turn the -- of a flag into a dash
add_module_names = False
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
html_theme = "furo"
pygments_style = "default"  # which colours diffs
html_show_search_summary = False  # which a site opened from disk cannot fetch
html_show_copyright = html_copy_source = False


def write_reference(app: Sphinx) -> None:
    shutil.rmtree(DOCS / "api", ignore_errors=True)
    (DOCS / "api").mkdir()
    for module in reference_pages.MODULES:
        (DOCS / f"api/{module}.rst").write_text(reference_pages.page(module), encoding="utf-8")
        for name in reference_pages.undocumented(module):
            logging.getLogger(__name__).warning("%s is public and has no docstring", name)


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Kept out of the Markdown, where a git host would show it as code."""
    if name == root_doc:
        for caption, pages in NAVIGATION.items():
            source[0] += _toctree([f":caption: {caption}", *pages])
    elif name == "docs/reference":
        source[0] = re.sub(reference_pages.MODULE_ROW, r"| [`\1`](api/\1.rst)", source[0])
        source[0] += _toctree([f"api/{module}" for module in reference_pages.MODULES])


def _toctree(lines: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", *lines, "```", ""])


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", write_index)
