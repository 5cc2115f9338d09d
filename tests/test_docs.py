"""The docs against the code: their links lead somewhere, the names that they give exist, and their examples run."""

import ast
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from places import ROOT

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
PAGES = [page for page in PAGES if page.name != "gpu-report.md"]  # which a script writes
NOTEBOOKS = sorted((ROOT / "examples").glob("*.ipynb"))
PACKAGES = sorted(path.parent.name for path in ROOT.glob("*/__init__.py"))
FOLDERS = [*PACKAGES, "scripts", "tests"]
ABOUT_THE_CODE = [ROOT / "CONTRIBUTING.md", *sorted((DOCS / "internals").glob("*.md"))]
# Their Python needs only the demo model. A page's blocks run one after another.
RUNNABLE = [
    "README.md",
    "docs/guides/cache.md",
    "docs/guides/cache-policies.md",
    "docs/guides/convert.md",
    "docs/guides/lab.md",
    "docs/guides/modules.md",
    "docs/guides/prompts.md",
    "docs/guides/sessions.md",
    "docs/guides/tools.md",
    "docs/internals/engine.md",
    "docs/internals/extending.md",
    "docs/internals/how-it-works.md",
    "docs/reference/python.md",
    "docs/reference/saved-state.md",
]


def read(path):
    return path.read_text(encoding="utf-8")


def prose(path):
    """A page without its code blocks, or a notebook's Markdown."""
    if path.suffix == ".ipynb":
        cells = json.loads(read(path))["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", read(path), flags=re.DOTALL)


def links(path):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^):\s]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        yield ((path.parent / file).resolve() if file else path), anchor


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), flags=re.DOTALL | re.MULTILINE)


def source_files(folders):
    suffixes = (".py", ".c", ".h", ".metal")
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]


@cache
def source_words():
    return {word for path in source_files(PACKAGES) for word in re.findall(r"\w+", read(path))}


@cache
def words_by_class():
    """The words in the body of each of the package's classes."""
    words = {}
    for path in source_files(PACKAGES):
        if path.suffix != ".py":
            continue
        text = read(path)
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef):
                body = "\n".join(lines[node.lineno : node.end_lineno])
                words.setdefault(node.name, set()).update(re.findall(r"\w+", body))
    return words


def name_of(path):
    return Path(path).name


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(path):
    for target, anchor in links(path):
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), target


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert set(DOCS.rglob("*.md")) - listed == {index}


def test_pages_that_the_source_names_exist():
    files = [*source_files(FOLDERS), ROOT / "pyproject.toml", ROOT / "MANIFEST.in"]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", read(path))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_source_files_that_the_docs_name_exist():
    pattern = rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/]*(?:\.(?:py|c|h|metal)\b|/(?=`))"
    named = {path for page in PAGES if page.name != "CHANGELOG.md" for path in re.findall(pattern, read(page))}
    assert "engine/executor.py" in named
    assert [path for path in named if "NAME" not in path and not (ROOT / path).exists()] == []


def test_the_layout_lists_every_package():
    table = read(ROOT / "CONTRIBUTING.md")
    assert sorted(re.findall(r"^\| \d+ \| `(\w+)/` \|", table, flags=re.MULTILINE)) == PACKAGES


@pytest.mark.parametrize("page", ABOUT_THE_CODE, ids=name_of)
def test_names_from_the_code_exist(page):
    names = set(re.findall(r"`([A-Z]\w+|[a-z]+_\w+)`", prose(page)))
    names -= {"PATH", "LLAMA_CPP_SOURCE", "LLAMA_CPP_0_18_SOURCE", "llama_cpp"}  # the tests' own
    assert names - source_words() == set()
    for owner, member in re.findall(r"\b([A-Z][a-z]\w+|LM)\.([a-z_]+)\b", read(page)):
        assert member in words_by_class().get(owner, ()), f"{owner}.{member}"


def test_the_step_is_quoted_as_it_stands():
    (quoted,) = python_blocks(DOCS / "internals/life-of-a-token.md")
    source = [line.strip() for line in read(ROOT / "engine/engine.py").splitlines()]
    assert quoted in "\n".join(source)


def test_the_drawing_names_modules_of_the_model(demo):
    labels = re.findall(r">([^<]+)</text>", read(DOCS / "images/architecture.svg"))
    paths = {label for label in labels if re.fullmatch(r"[a-z]+[_.][a-z_.]+", label)}
    modules = {path.removeprefix("layers.0.") for path, _ in demo.model.named_modules()}
    assert "altup.predictions" in paths
    assert paths <= modules


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_examples_run(page, tmp_path):
    blocks = python_blocks(ROOT / page)
    assert blocks
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
