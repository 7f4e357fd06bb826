"""`make test-host` runs this first, so that it fails where there is no source tree."""

from tests.host.conftest import NO_TREE, TREES

if not TREES:
    raise SystemExit(NO_TREE)
