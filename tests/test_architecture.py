"""Imports run one way, and the layers that answer in a second stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import trtllm_qwen35

PACKAGE = Path(trtllm_qwen35.__file__).parent
# A part may import those on later lines.
LAYERS = (
    ("__main__",),
    ("cli",),
    ("commands",),
    ("backends",),
    ("api",),
    ("sampling",),
    ("layers",),
    ("weights",),
    ("checks",),
    ("planning",),
    ("hosts",),
    ("checkpoint",),
    ("formats",),
    ("findings", "activation", "isolation"),
    ("changes",),
)
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
FILES = [file for file in sorted(PACKAGE.rglob("*.py")) if file != PACKAGE / "__init__.py"]


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(file):
    """The dotted names that a file imports, anywhere in it."""
    package = [PACKAGE.name, *file.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            )


def test_imports_run_one_way():
    wrong = [
        f"{file.relative_to(PACKAGE)} imports {'.'.join(name)}"
        for file in FILES
        for name in imports(file)
        if name[0] == PACKAGE.name
        and name[1] in RANK
        and name[1] != part_of(file)
        and RANK[name[1]] <= RANK[part_of(file)]
    ]
    assert not wrong


@pytest.mark.parametrize(
    ("library", "parts"),
    [
        ("tensorrt_llm", {"backends", "hosts"}),
        ("transformers", {"backends", "commands", "hosts"}),
        ("torch", {"backends", "commands", "hosts", "layers", "sampling", "weights"}),
        ("humming", {"layers"}),
    ],
)
def test_who_imports_what(library, parts):
    assert {part_of(file) for file in FILES if any(name[0] == library for name in imports(file))} <= parts


def test_the_api_the_checks_and_the_parts_below_them_load_no_torch():
    light = [file for file in FILES if RANK[part_of(file)] >= RANK["checks"] or part_of(file) == "api"]
    modules = [".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts) for file in light]
    script = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
