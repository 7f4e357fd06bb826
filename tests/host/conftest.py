"""Fixtures for tests that run TensorRT-LLM's source on the rig (docs/host-rig.md)."""

import collections
import contextlib
import functools
import os
from pathlib import Path

import pytest

from tests.host.rig.process import HostGroup, HostProcess, RemoteError, Server, ServerError

__all__ = ["HostProcess", "RemoteError", "Server", "ServerError"]

SOURCES = Path(os.environ.get("TRTLLM_SOURCES") or "~/.cache/trtllm-qwen35/hosts").expanduser()


def _trees():
    trees = sorted(path.parents[1] for path in SOURCES.glob("*/tensorrt_llm/__init__.py"))
    reason = f"no TensorRT-LLM source in {SOURCES}/<version>/tensorrt_llm (TRTLLM_SOURCES sets the folder)"
    absent = pytest.param(None, id="no-host", marks=[pytest.mark.host, pytest.mark.skip(reason=reason)])
    return [pytest.param(tree, id=tree.name, marks=pytest.mark.host) for tree in trees] or [absent]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test's quick cases take turns among the trees. Its other pairs of case and tree are `slow`."""
    trees, cases = [param.values[0] for param in _trees()], collections.defaultdict(list)
    for item in items:
        if (
            item.get_closest_marker("host")
            and "tree" in item.fixturenames
            and not item.get_closest_marker("slow")
        ):
            cases[item.function, trees.index(item.callspec.params["tree"])].append(item)
    for (_, tree), own in cases.items():
        own.sort(key=lambda item: item.name)
        for number, item in enumerate(own if len(own) >= len(trees) else ()):
            if number % len(trees) != tree:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", params=_trees())
def tree(request):
    return request.param


@pytest.fixture(scope="session")
def started():
    """Starts each process once, though every test file goes through the trees. An import takes 20 s."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind, *args: stack.enter_context(contextlib.closing(kind(*args))))


@pytest.fixture(scope="session")
def host(started, tree):
    return started(HostProcess, tree)


@pytest.fixture(scope="session")
def two_ranks(started, tree):
    return started(HostGroup, tree, 2)
