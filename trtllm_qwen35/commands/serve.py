"""`serve`: chooses the engine, and lets it launch."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..engines.base import Deployment, Launch
from ..engines.requests import ServingRequest
from ..engines.selection import select_engine
from .deployment import assess, find_target, open_requested
from .fixes import check_deployment


def _check_with_safe_flags(request: ServingRequest) -> Deployment:
    target = find_target(request)
    with open_requested(request) as checkpoint:
        as_given = assess(request, checkpoint, target)
        flags = request.flags | as_given.engine.safe_flags(as_given)
        return check_deployment(replace(request, flags=flags), checkpoint, target)


def serve(
    request: ServingRequest, host: str, port: int, words: Sequence[str], flag_names: Callable[[], list[str]]
) -> None:
    launcher = pkgutil.resolve_name(select_engine(find_target(request)).launcher)
    launcher(Launch(request, host, port, words, flag_names, _check_with_safe_flags))
