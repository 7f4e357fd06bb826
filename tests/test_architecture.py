"""Imports run one way, and the layers that answer in a second stay light."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trtllm_qwen35
from trtllm_qwen35.hosts import patch_table
from trtllm_qwen35.hosts.patch_table import Scope

PACKAGE = Path(trtllm_qwen35.__file__).parent
# A part may import those on later lines.
LAYERS = (
    ("__main__",),
    ("cli",),
    ("commands",),
    ("engines",),
    ("api",),
    ("sampling", "reuse"),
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
        ("tensorrt_llm", {"engines", "hosts"}),
        ("transformers", {"engines", "commands", "hosts", "layers"}),
        ("torch", {"engines", "commands", "hosts", "layers", "sampling", "weights"}),
        ("humming", {"layers"}),
    ],
)
def test_who_imports_what(library, parts):
    assert {part_of(file) for file in FILES if any(name[0] == library for name in imports(file))} <= parts


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def lines_matching(pattern, files):
    lines = ((file, line) for file in files for line in file.read_text().splitlines())
    return [
        f"{file.relative_to(PACKAGE)}: {line.strip()}" for file, line in lines if re.search(pattern, line)
    ]


def test_the_api_the_engines_interface_and_the_parts_below_the_checks_load_no_torch():
    def is_light(file):
        plans = part_of(file) == "engines" and "runtime" not in str(file.relative_to(PACKAGE))
        return plans or RANK[part_of(file)] >= RANK["checks"] or part_of(file) == "api"

    script = (
        f"import sys, {', '.join(map(module_name, filter(is_light, FILES)))}; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_there_is_no_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = set(map(module_name, FILES))
    graph = {}
    for file in FILES:
        names = ((".".join(name), ".".join(name[:-1])) for name in imports(file))
        graph[module_name(file)] = {whole if whole in modules else home for whole, home in names} & modules
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_engines_ask_which_engine_it_is():
    asks = (
        r"(==|!=|\bis|\bis not|\bin) \(?Backend\.|\.backend (==|!=|is\b|in\b)|\.native\b|is_native\(|"
        r"isinstance\(.*Engine\b|\b(Classic|AutoDeploy|Native|Embedded|LlamaCpp|Trtllm)Engine\b|runs_own_model"
    )
    probes = {PACKAGE / "hosts" / "capabilities.py", PACKAGE / "hosts" / "source.py"}
    assert not lines_matching(asks, [f for f in FILES if part_of(f) != "engines" and f not in probes])


def test_an_engine_imports_no_other_engine():
    folders = {"classic", "autodeploy", "native", "embedded", "llama_cpp"}
    for file in (PACKAGE / "engines").glob("*/**/*.py"):
        imported = {name[2] for name in imports(file) if name[:2] == [PACKAGE.name, "engines"]}
        assert imported & folders <= {file.relative_to(PACKAGE).parts[1]}, file


def assigned_patches(file):
    """Finds assignments to an attribute of what the host exports, and of functions to another's object."""
    tree = ast.parse(file.read_text())
    hosts = {name[-1] for name in imports(file) if name[0] == "tensorrt_llm"}
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        value = ast.unparse(node.value)
        is_function = value.startswith(("lambda", "functools.partial")) or value in functions
        for target in (target for target in node.targets if isinstance(target, ast.Attribute)):
            owner = ast.unparse(target).split(".")[0]
            if owner in hosts or (is_function and owner != "self"):
                yield f"{file.relative_to(PACKAGE)}: {ast.unparse(node)}"


def test_the_host_is_patched_only_through_the_table():
    """The adapters change Transformers, and have a table of their own."""
    files = [file for file in FILES if part_of(file) == "engines" and "embedded" not in file.parts]
    assert not [patch for file in files for patch in assigned_patches(file)]
    others = [file for file in FILES if "adapters" not in file.parts and file.name != "patching.py"]
    assert not lines_matching(r"(?<![.\w])(wrap|replaced|restoring)\(|mock\.patch", others)


def test_every_row_of_the_patch_table_is_applied():
    source = "".join(file.read_text() for file in FILES if part_of(file) == "engines")
    for patch in patch_table.BY_NAME.values():
        is_named = f'"{patch.name}"' in source or f"{patch.name}=" in source
        assert patch.reason and (patch.wrapper or is_named or patch.scope is Scope.SUBCLASS), patch


def test_only_the_recurrent_state_touches_the_mamba_cache():
    touches = r"get_(ssm|conv)_states|get_state_indices|mamba_cache_index|\.mamba_cache\b"
    assert {line.partition(":")[0] for line in lines_matching(touches, FILES)} == {
        "engines/classic/runtime/state.py"
    }
