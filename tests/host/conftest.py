"""Fixtures for tests that run TensorRT-LLM's source on the rig (docs/host-rig.md)."""

import collections
import contextlib
import functools
import os
import zlib
from pathlib import Path

import pytest

from tests.host.rig.process import HostGroup, HostProcess, RemoteError, Server, ServerError

__all__ = ["HostProcess", "RemoteError", "Server", "ServerError"]

SOURCES = Path(os.environ.get("TRTLLM_SOURCES") or "~/.cache/trtllm-qwen35/hosts").expanduser()


TREES = sorted(path.parents[1] for path in SOURCES.glob("*/tensorrt_llm/__init__.py"))
NO_TREE = (
    f"there is no TensorRT-LLM source in {SOURCES}/RELEASE/tensorrt_llm. Copy that folder there from a clone "
    "of TensorRT-LLM at a classic release, or set TRTLLM_SOURCES; docs/host-rig.md has the steps"
)
MOST_QUICK_CASES, LARGE_MATRIX = 5, 12


def _trees():
    absent = pytest.param(None, id="no-host", marks=[pytest.mark.host, pytest.mark.skip(reason=NO_TREE)])
    return [pytest.param(tree, id=tree.name, marks=pytest.mark.host) for tree in TREES] or [absent]


def _tree_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("tree")


def _take_turns(function, cases):
    """Each case has one tree's item as its own. The others are `slow`, or dropped from a large matrix.

    Returns the dropped items.
    """
    dropped, first = [], zlib.crc32(function.__name__.encode())
    quick = [items for items in cases if not items[0].get_closest_marker("slow")]
    kept_quick = quick[:: -(-len(quick) // MOST_QUICK_CASES) or 1]
    for number, items in enumerate(cases):
        own = items[(first + (kept_quick.index(items) if items in kept_quick else number)) % len(items)]
        for item in items:
            if item is not own and len(cases) > LARGE_MATRIX:
                dropped.append(item)
            elif item is not own or items not in kept_quick:
                item.add_marker(pytest.mark.slow)
    return dropped


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Unless a test is marked `every_tree`, its cases take turns among the trees."""
    dropped, tests = [], collections.defaultdict(lambda: collections.defaultdict(list))
    for item in filter(_tree_of, items):
        if not all(mark.args[0](_tree_of(item)) for mark in item.iter_markers("trees")):
            dropped.append(item)
        elif not item.get_closest_marker("every_tree"):
            tests[item.function][item.name.replace(_tree_of(item).name, "", 1)].append(item)
    for function, cases in tests.items():
        dropped += _take_turns(function, [sorted(cases[name], key=_tree_of) for name in sorted(cases)])
    unwanted = set(dropped)
    items[:] = [item for item in items if item not in unwanted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where there are trees, only the absence of `../shared` may skip a host test."""
    report = yield
    if (
        report.skipped
        and TREES
        and item.get_closest_marker("host")
        and "../shared" not in str(report.longrepr)
    ):
        report.outcome, report.longrepr = "failed", f"a host test was skipped: {report.longrepr}"
    return report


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
