"""Humming's kernels, through the stand-in in tests/humming."""

import contextlib

from tests.humming.stand_in import humming_on_the_cpu

from . import hooks
from .config import settings

_for_good = contextlib.ExitStack()


def install():
    hooks.after_import("humming", lambda _: _for_good.enter_context(humming_on_the_cpu(lambda: settings.sm)))
