"""The manual agrees with the product."""

import ast
import re

import pytest

from tests.fixtures import REPOSITORY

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


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.parent.name != "examples") <= 13_500
