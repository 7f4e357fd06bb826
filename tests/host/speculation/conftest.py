import functools

import pytest

from tests.host.speculation import probes


@pytest.fixture(scope="session")
def plain(host):
    """What the host's loop does with `probes.JOBS` and no speculation, for a checkpoint's folder."""
    return functools.cache(lambda folder: host.call(probes.observe, folder, None))
