"""Only the files about an architecture or its towers tell architectures apart."""

import ast
import tomllib

import pytest
from places import ROOT

from gemma3n.convert.architectures import registered

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
NAMES = {name for each in registered() for name in (each.name, *each.hf_model_types, each.hf_class)}
CLASSES = {kind.__name__ for each in registered() for kind in (type(each), each.config_class, each.model_class)}
# Words that only look like an architecture's: the names of tokenizers and templates, and the package's own.
HOMONYMS = {
    "convert/gguf/tokenizer.py": {"llama", "gemma4", "bert", "t5"},
    "text/templates/builtin.py": {"gemma4"},
    "convert/gguf/other_vocabularies.py": {"bert", "t5"},
}
PACKAGE = "gemma3n"


def mentions(node, names):
    """Whether this is one of the names or of the classes, or a collection written out with one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(mentions(item, names) for item in node.elts)
    if isinstance(node, ast.BinOp):
        return mentions(node.left, names) or mentions(node.right, names)
    if isinstance(node, ast.Constant):
        return node.value in names
    return getattr(node, "id", getattr(node, "attr", None)) in CLASSES


def tells_apart(node, names):
    match node:
        case ast.Compare(left, _, others):
            return any(mentions(side, names) for side in (left, *others))
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, kinds]):
            return mentions(kinds, names)
        case ast.Call(ast.Attribute(ast.Attribute(attr="architecture"), "startswith" | "endswith")):
            return True
        case ast.MatchValue(value) | ast.MatchClass(value):
            return mentions(value, names)
        case ast.Dict(keys):
            return any(mentions(key, names - {PACKAGE}) for key in keys)
        case ast.Subscript(slice=ast.Attribute(attr="architecture")):
            return True
        case ast.Call(ast.Attribute(attr="get"), [ast.Attribute(attr="architecture"), *_]):
            return True
    return False


def offences(source, names=NAMES):
    return [node.lineno for node in ast.walk(ast.parse(source)) if tells_apart(node, names)]


@pytest.mark.parametrize(
    "source",
    [
        'config.architecture == "gemma3n"',
        'name in ("gemma3_text", "other")',
        'config.architecture.startswith("gemma")',
        "isinstance(model, Other | models.Gemma3n)",
        "type(config) is LlamaConfig",
        '{"llama": 1}',
        "{Gemma3Config: 1}",
        "TABLE[config.architecture]",
        "TABLE.get(config.architecture)",
        'match name:\n case "gemma3": pass',
    ],
)
def test_the_search_finds(source):
    assert offences(source)


def test_nothing_else_tells_architectures_apart():
    folders = [*SETUPTOOLS["package-dir"].values(), "scripts"]
    paths = {path.relative_to(ROOT).as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert {"convert/source.py", "engine/context.py", "scripts/train_demo.py"} <= paths
    found = {
        path: offences((ROOT / path).read_text(encoding="utf-8"), NAMES - HOMONYMS.get(path, set()))
        for path in paths
        if not path.startswith(("convert/architectures/", "convert/towers/gemma"))
    }
    assert {path: lines for path, lines in found.items() if lines} == {}


def test_each_folder_of_convert_is_installed():
    for folder in {path.parent for path in (ROOT / "convert").rglob("*.py")}:
        assert ".".join([PACKAGE, *folder.relative_to(ROOT).parts]) in SETUPTOOLS["packages"]
