"""Rules for how the source is laid out, which no import contract can state."""

import ast
import re
from graphlib import TopologicalSorter

import pytest
import torch
from places import ROOT
from torch import nn

FOLDERS = ("api", "cache", "convert", "engine", "errors", "kernels", "lab", "media", "model", "serve", "text")
OVERRIDABLE = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}  # `nn.Module` leaves these to subclasses


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCH_MEMBERS = {*filter(is_private, dir(torch.Tensor) + dir(nn.Module())), "_metadata", "_schema"} - OVERRIDABLE


def private_uses(source):
    """The private names of torch that the source imports, reaches from an import, or reads from an object."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}  # dotted paths in torch, by their local names
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    imported = {name: path for name, path in imported.items() if path.split(".")[0] == "torch"}
    found = {part for path in imported.values() for part in path.split(".") if is_private(part)}

    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in attributes:
        root = ast.unparse(node).split(".")[0]
        if root in imported or (node.attr in TORCH_MEMBERS and not (root == "self" and node.attr in own)):
            found.add(node.attr)
    return found | {node.value for node in nodes if isinstance(node, ast.Constant) and node.value in TORCH_MEMBERS}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\ntorch._C.anything()", {"_C"}),
        ("from torch.utils._pytree import tree_map", {"_pytree"}),
        ("from torch.autograd import forward_ad as ad\nad._current_level", {"_current_level"}),
        ("x._version, self._modules, getattr(module, '_buffers')", {"_version", "_modules", "_buffers"}),
        ("import torch\nself._parameters = torch.__version__\nself._parameters, other._unrelated", set()),
    ],
)
def test_the_search_for_private_names(source, expected):
    assert private_uses(source) == expected


def test_one_module_holds_torchs_private_interfaces():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    uses = {path.relative_to(ROOT).as_posix(): private_uses(path.read_text(encoding="utf-8")) for path in paths}
    assert uses.pop("kernels/torch_internals.py")
    assert {path: names for path, names in uses.items() if names} == {}


def imported_files(path):
    """Those that a Python file imports relatively, also inside a function or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                member = source / alias.name
                candidates = [member.with_suffix(".py"), member / "__init__.py"]
                candidates += [source.with_suffix(".py"), source / "__init__.py"]
                yield next(candidate for candidate in candidates if candidate.is_file())


def included_files(path):
    return [path.parent / name for name in re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8"))]


@pytest.mark.parametrize(("pattern", "dependencies"), [("*.py", imported_files), ("*.[ch]", included_files)])
def test_the_kernels_have_no_import_circles(pattern, dependencies):
    graph = {path: set(dependencies(path)) for path in (ROOT / "kernels").rglob(pattern)}
    assert sum(map(len, graph.values())) > 30
    TopologicalSorter(graph).prepare()  # which raises at a circle, and names its files


def test_the_engine_names_no_back_end():
    back_end = re.compile(r"\b(cuda|triton|metal|mps)\b|kernels\.cpu", re.IGNORECASE)
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "engine").rglob("*.py")}
    assert "runner.py" in sources
    assert [name for name, source in sources.items() if back_end.search(source)] == []
