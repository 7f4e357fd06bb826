"""Puts our sampler in front of the host's, in a worker's `PyExecutor`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensorrt_llm.bindings.executor import FinishReason
from tensorrt_llm.executor.result import Logprob

from .....hosts.patching import wrap_instance
from .....sampling.sampler import Logprobs
from .attachment import attachment_of, detach
from .replies import StepReport
from .steps import StepSampler


def detach_settings(original: Callable[..., Any], executor: Any, request: Any) -> Any:
    """Wraps `_validate_request`, which sees each new request on every rank."""
    detach(request)
    return original(executor, request)


def _sample(
    ours: StepSampler,
    original: Callable[..., Any],
    scheduled: Any,
    outputs: Any,
    prompt_rows: Any,
    *args: Any,
) -> Any:
    with torch.inference_mode():
        report = ours.after_step(scheduled, outputs, prompt_rows)
    state = original(scheduled, outputs, prompt_rows, *args)
    state.host.qwen35_report = report  # The host's event comes after our copies, so it covers them too.
    return state


def _entries(tokens: Sequence[int], logprobs: Logprobs, top: int) -> list[dict[int, Any]]:
    """The chosen token comes first, because the host adds up each entry's first value."""
    entries = []
    for token, chosen, rank, values, rivals in zip(
        tokens, *(part.tolist() for part in logprobs), strict=False
    ):
        likeliest = enumerate(zip(rivals[:top], values, strict=False), 1)
        entry = {token: Logprob(chosen, rank)}
        entries.append(entry | {rival: Logprob(value, place) for place, (rival, value) in likeliest})
    return entries


def _update(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    report: StepReport = state.host.qwen35_report
    if not (report.failed or report.logprobs):
        return original(state, *args, **kwargs)
    requests = state.scheduled_requests.all_requests()
    lengths = [request.get_num_tokens(0) for request in requests]
    result = original(state, *args, **kwargs)
    rows = {request_id: row for row, request_id in enumerate(report.logprob_requests)}
    for request, length in zip(requests, lengths, strict=True):
        attachment, row = attachment_of(request), rows.get(request.py_request_id)
        if report.logprobs and row is not None and attachment and attachment.sampling.logprobs is not None:
            tokens = [request.get_token(0, index) for index in range(length, request.get_num_tokens(0))]
            own = Logprobs(*(part[row] for part in report.logprobs))
            request.py_result.append_log_probs([_entries(tokens, own, attachment.sampling.logprobs)])
        if request.py_request_id in report.failed and not request.is_finished:
            request.finish_by_reason(FinishReason.CANCELLED)
    return result


def put_in_front(host_sampler: Any, ours: StepSampler) -> None:
    """The host builds its executor twice, around one sampler."""
    wrap_instance(host_sampler, "Sampler.sample_async", functools.partial(_sample, ours))
    wrap_instance(host_sampler, "Sampler.update_requests", _update)
