import contextlib

import pytest

from tests.host.rig.process import HostGroup


@pytest.fixture(scope="module")
def four_ranks(tree):
    with contextlib.closing(HostGroup(tree, 4)) as group:
        yield group
