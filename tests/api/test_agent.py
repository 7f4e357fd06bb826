"""An agent's requests, on the embedded engine."""

import pytest

from tests.api.agent import *  # noqa: F403
from tests.api.support import serving
from tests.fixtures.scripted import scripted


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(scripted(tmp_path_factory.mktemp("scripted"))) as url:
        yield url
