"""Checks whether a deployment will work, and if not, finds the fix."""

import os
from pathlib import Path

from ...checkpoint.files import no_collection, unreadable
from ...engines.requests import Parsers, ServingRequest
from ...findings import Qwen35Error
from ...hosts.options.file import OptionsFile, read_options
from ...hosts.options.values import Key
from ..deployment import find_target, open_requested
from ..fixes import check_deployment
from .report import CheckReport
from .summary import summarize


def _report(request: ServingRequest, strict: bool) -> CheckReport:
    target = find_target(request)
    with open_requested(request) as checkpoint:
        deployment = check_deployment(request, checkpoint, target)
        return CheckReport(deployment.findings, *summarize(deployment), strict)


def check(
    path: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    gpu: str | None = None,
    tp_size: int | None = None,
    trtllm: str | None = None,
    reasoning_parser: str | None = None,
    tool_parser: str | None = None,
    strict: bool = False,
) -> CheckReport:
    """The report of `trtllm-qwen35 check`, whose flags these are. Problems are findings, not exceptions.

    Without `path` it describes the installation.
    """
    if path is None:
        from .environment import check_environment

        return check_environment(strict=strict)
    try:
        file = read_options(Path(config)) if config else OptionsFile()
        flags: dict[Key, object] = {("tensor_parallel_size",): tp_size}
        parsers = Parsers(reasoning_parser, tool_parser)
        assumes_host = any((config, gpu, tp_size, trtllm, reasoning_parser, tool_parser))
        request = ServingRequest(path, backend, gpu, trtllm, file, flags, parsers, assumes_host=assumes_host)
        with no_collection():
            return _report(request, strict)
    except Qwen35Error as refused:
        return CheckReport(refused.findings)
    except OSError as cause:
        return CheckReport(unreadable(cause).findings)
