"""A request's settings, on their way from the front end to every rank."""

from dataclasses import dataclass, replace
from typing import Any

from .....reuse.turns import Headers
from .....sampling.settings import Sampling
from .....sampling.vocabulary import VocabularySource


@dataclass(frozen=True)
class Attachment:
    """It poses as a logits processor, the one object of a caller's that every release sends to all ranks."""

    sampling: Sampling
    vocabulary: VocabularySource
    headers: Headers
    asks_for_context: bool = False
    """The worker answers such a request with an error that has its context length, and does not run it."""

    def __call__(self, request_id: int, logits: Any, token_ids: Any, stream: Any, client_id: Any) -> None:
        raise RuntimeError(
            "this worker lacks trtllm-qwen35's sampler; install the same release on every node"
        )


def split_processors(processors: Any) -> tuple[Attachment | None, list[Any]]:
    """Returns our attachment, if there is one, and the caller's own logits processors."""
    listed = processors if isinstance(processors, list) else [processors] if processors else []
    ours = next((one for one in listed if isinstance(one, Attachment)), None)
    return ours, [one for one in listed if one is not ours]


def detach(request: Any) -> None:
    """A worker calls this once for each new request, before the host's loop looks at it."""
    attachment, others = split_processors(request.py_logits_post_processors)
    if attachment is None:
        return
    (seed,) = request.sampling_config.random_seed  # The host gives each of a request's `n` replies its own.
    request.py_qwen35_attachment = replace(attachment, sampling=replace(attachment.sampling, seed=seed))
    request.py_logits_post_processors = others or None
    request.py_return_log_probs = False  # The host still keeps and sends those that we append.


def attachment_of(request: Any) -> Attachment | None:
    """Returns a request's attachment. The host's warm-up, padding and profiling requests have none."""
    return getattr(request, "py_qwen35_attachment", None)
