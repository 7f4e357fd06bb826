"""The manual agrees with the product."""

import ast
import os
import re
import subprocess
import sysconfig

import pytest

from tests.fixtures import REPOSITORY
from trtllm_qwen35.cli import main

PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
_MAKERS = {"error", "warning", "note", "refusal"}


def codes_in_the_source():
    """The first argument of whatever makes a finding, such as `(error if ... else warning)(code, ...)`."""
    for file in REPOSITORY.glob("trtllm_qwen35/**/*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and call.args and not isinstance(call.func, ast.Attribute):
                makers = {node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)} & _MAKERS
                constants = [n.value for n in ast.walk(call.args[0]) if isinstance(n, ast.Constant)]
                yield from constants if makers else ()


def test_every_finding_code_is_listed_and_every_listed_one_exists():
    entries = re.findall(r"^- ([^:]+):", (REPOSITORY / "docs/findings.md").read_text(), re.M)
    listed = re.findall(r"`([a-z][a-z0-9-]+)`", " ".join(entries))
    assert set(codes_in_the_source()) - set(listed) == set()
    source = "".join(file.read_text() for file in REPOSITORY.glob("trtllm_qwen35/**/*.py"))
    assert [code for code in listed if f'"{code}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def commands_in(page):
    text = page.read_text().replace("\\\n", " ")
    return re.findall(r"^ *(?:\w+=\S+ )*(trtllm-qwen35 [a-z]+\b.*)$", text, re.M)


COMMANDS = sorted({command for page in PAGES for command in commands_in(page)})
# The others need a checkpoint of the user's or a server, or are one.
RUNNABLE = [c for c in COMMANDS if re.match(r"trtllm-qwen35 (?!serve)\w+ example", c) and "--url" not in c]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_have_only_flags_that_exist(command):
    name = command.split()[1]
    known = {flag for parameter in main.commands[name].params for flag in parameter.opts}
    if name != "serve":  # which passes the host's flags on
        assert set(re.findall(r"--[\w-]+", command.partition("#")[0])) <= known


@pytest.mark.parametrize("command", RUNNABLE)
def test_commands_on_the_example_model_work(tmp_path, command):
    (tmp_path / "configs").symlink_to(REPOSITORY / "configs")
    variables = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    done = subprocess.run(command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.parent.name != "examples") <= 12_000
