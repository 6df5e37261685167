"""The reference's pages, one for each module that reference.md lists, as reStructuredText."""

import contextlib
import importlib
import inspect
import io
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sphinx.pycode import ModuleAnalyzer

import gradsurgery
from gradsurgery_integrations import cli

MODULE_ROW = re.compile(r"^\| `(gradsurgery[\w.]*)`", re.MULTILINE)
MODULES = MODULE_ROW.findall(Path(__file__).with_name("reference.md").read_text(encoding="utf-8"))

_TRAINING = "gradsurgery_integrations.training"
# A module's public names are its `__all__`, but for these. Their undocumented members are private.
_CHOSEN = {
    "gradsurgery.testing": ["gradsurgery.testing.check_rule"],
    _TRAINING: [
        f"{_TRAINING}.capture.Capture",
        f"{_TRAINING}.run.Run",
        *(f"{_TRAINING}.settings.{name}" for name in ("Settings", "Budget", "DataOptions")),
        *(f"{_TRAINING}.recipes.{name}" for name in ("RECIPES", "Recipe")),
        f"{_TRAINING}.backbones.BACKBONES",
        *(f"{_TRAINING}.backbones.protocol.{name}" for name in ("Backbone", "Setup", "Rendering")),
        f"{_TRAINING}.backbones.pixel.Pixel",
        f"{_TRAINING}.backbones.scaffold.Scaffold",
        "gradsurgery_integrations.runs.opening.open_model",
        f"{_TRAINING}.evaluation.render_and_photo",
    ],
    cli.__name__: [f"{cli.__name__}.main"],
}
_FIRST = ("gradsurgery.ReconciledOptimizer", "gradsurgery.reconcile")
_PROMISES = {
    "scale_equivariant": "The result scales with the gradients.",
    "permutation_invariant": "The order of the groups does not matter.",
    "non_conflicting": "The result conflicts with no group.",
    "non_conflicting_pair": "Given two groups, the result conflicts with neither.",
    "linear_when_aligned": "Gradients that agree are simply summed or averaged.",
    "sync_free_pair": "A round of two groups never waits for the GPU.",
}
_OUTPUTS = {"sum": "their sum", "mean": "their mean", "own": "neither their sum nor their mean"}


def public_names(module: str) -> list[str]:
    """Each name as its whole dotted path."""
    if module in _CHOSEN:
        return _CHOSEN[module]
    return [f"{module}.{name}" for name in importlib.import_module(module).__all__]


def undocumented(module: str) -> Iterator[str]:
    """The public names, methods and properties without a docstring. An override needs none."""
    for path in public_names(module):
        thing = pkgutil.resolve_name(path)
        if not _docstring(path, thing):
            yield path
        if inspect.isclass(thing) and module not in _CHOSEN:
            for name, member in vars(thing).items():
                is_own = not any(hasattr(base, name) for base in thing.__bases__)
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_own and is_code and not name.startswith("_") and not member.__doc__:
                    yield f"{path}.{name}"


def page(module: str) -> str:
    title = _heading(module.removeprefix("gradsurgery_integrations."), "=")
    parts = [title, f"`import {module}`", f".. automodule:: {module}"]
    if module == "gradsurgery.rules":
        parts += [*map(_rule, gradsurgery.available_rules()), _heading("Writing a rule", "-")]
    if module == cli.__name__:
        parts += [*map(_command, cli.COMMANDS), _heading("From Python", "-")]
    for path in sorted(public_names(module), key=lambda path: path not in _FIRST):
        if module != "gradsurgery.rules" or path.rpartition(".")[2] not in gradsurgery.__all__:
            parts.append(_entry(path, module))
    return "\n\n".join(parts) + "\n"


def _is_constant(thing: Any) -> bool:
    is_code = inspect.isclass(thing) or inspect.isroutine(thing)
    return not (is_code and thing.__module__.startswith("gradsurgery"))


def _docstring(path: str, thing: Any) -> str:
    module, _, name = path.rpartition(".")
    if not _is_constant(thing):
        text = thing.__doc__ or ""
        return "" if text.startswith(f"{name}(") else text  # as a dataclass makes up
    # A constant's is the `#:` comment in the file that defines it.
    files = [each for each in sys.modules if f"{each}.".startswith(f"{module}.")]
    comments = (ModuleAnalyzer.for_module(each).find_attr_docs().get(("", name)) for each in files)
    return " ".join(next(filter(None, comments), [])).strip()


def _entry(path: str, page_module: str) -> str:
    thing = pkgutil.resolve_name(path)
    module, _, name = path.rpartition(".")
    lines = [f".. currentmodule:: {module}", ""]
    if module != page_module:
        lines += [f"In `{module}`:", ""]
    if _is_constant(thing):
        values = ", ".join(f"`{each}`" for each in thing) if isinstance(thing, dict | tuple) else ""
        lines += [f".. data:: {name}", "", f"   {_docstring(path, thing)} {values}"]
    elif inspect.isclass(thing):
        lines += [f".. autoclass:: {name}", "   :members:"]
        if thing is gradsurgery.ReconciledOptimizer:
            lines.append("   :inherited-members: Optimizer")
    else:
        lines.append(f".. autofunction:: {name}")
    return "\n".join(lines)


def _rule(name: str) -> str:
    rule = gradsurgery.make_rule(name)
    scopes = [f"`{scope}`" + " (default)" * (scope == rule.default_scope) for scope in rule.scopes]
    facts = {
        "Formula": rule.formula,
        "Paper": rule.paper,
        "Scopes": ", ".join(scopes),
        "Equal gradients give": _OUTPUTS[rule.output_scale],
        "By default": " ".join(text for promise, text in _PROMISES.items() if rule.keeps(promise)),
        "Cost": rule.cost,
    }
    kind = type(rule)
    return "\n".join(
        [
            _heading(name, "-"),
            f"\n.. autoclass:: {kind.__module__}.{kind.__name__}\n   :members:\n",
            *(f"   :{label}: {text}" for label, text in facts.items() if text),
        ]
    )


def _command(name: str) -> str:
    # In ASCII, the help has no boxes for a web font to misalign.
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        cli.main([name, "--help"])
    output.seek(0)
    text = "\n".join(textwrap.fill(line.rstrip(), 90) for line in output)
    heading = _heading(f"gradsurgery {name}", "-")
    return f"{heading}\n\n.. code-block:: text\n\n{textwrap.indent(text, '   ')}"


def _heading(title: str, mark: str) -> str:
    return f"{title}\n{mark * len(title)}"
