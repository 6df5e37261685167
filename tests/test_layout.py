"""The shape of the source: imports are absolute and point one way, and class names are unique."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "gradsurgery", ROOT / "integrations" / "gradsurgery_integrations"]
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)


def nodes(package, kinds):
    for file in sorted(package.rglob("*.py")):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        yield from ((file, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imports(package):
    """Each file with each dotted name that it imports, inside functions too."""
    for file, node in nodes(package, (ast.Import, ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((file, prefix + alias.name) for alias in node.names)


def file_of(name, package):
    path = package.parent.joinpath(*name.split("."))
    candidates = [path.with_suffix(".py"), path / "__init__.py"]
    found = [candidate for candidate in candidates if candidate.is_file()]
    return found[0] if found else file_of(name.rpartition(".")[0], package)


def cycle_in(package):
    """A cycle among the entries of any one folder, with each subfolder taken as a whole."""
    needs = defaultdict(set)
    for file, name in imports(package):
        if name.split(".")[0] != package.name:
            continue
        ours, theirs = (path.relative_to(package).parts for path in (file, file_of(name, package)))
        for depth in range(1, min(len(ours), len(theirs)) + 1):
            if ours[:depth] != theirs[:depth]:
                needs["/".join(ours[:depth])].add("/".join(theirs[:depth]))
                break
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@each_package
def test_imports_are_absolute(package):
    assert [file for file, node in nodes(package, ast.ImportFrom) if node.level] == []


@each_package
def test_imports_point_one_way(package):
    assert cycle_in(package) is None


def test_a_cycle_between_folders_is_found_though_no_two_files_import_each_other(tmp_path):
    sources = {"a/x.py": "from p.b.x import f", "a/y.py": "", "b/x.py": "", "b/y.py": ""}
    for name, source in sources.items():
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_text(source)
    assert cycle_in(tmp_path / "p") is None
    (tmp_path / "p/b/y.py").write_text("def late():\n    from p.a import y")
    assert set(cycle_in(tmp_path / "p")) == {"a", "b"}


def test_the_core_never_imports_the_integrations():
    core, integrations = PACKAGES
    assert [file for file, name in imports(core) if name.startswith(integrations.name)] == []


@each_package
def test_no_two_classes_share_a_name(package):
    files = defaultdict(list)
    for file, node in nodes(package, ast.ClassDef):
        files[node.name].append(file)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
