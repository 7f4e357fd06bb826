"""On both backends, a worker that runs our model gets our sampler, and reports its loop's death."""

import time
from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmResponse
from tensorrt_llm._torch.speculative import get_num_extra_kv_tokens
from tensorrt_llm.executor.utils import RequestError

from ....checkpoint.files import first_line
from ....sampling.sampler import Sampler
from .front_end import current_device
from .llm_api import CONTEXT_LENGTH_IS, LOOP_DIED
from .sampling.attachment import split_processors
from .sampling.executor import put_in_front
from .sampling.steps import AfterModel

_POLL_SECONDS = 0.05


def _our_vocab_size(model_engine: Any) -> int | None:
    """Returns our model's vocabulary size, or None for another model.

    On AutoDeploy the model is a graph by now, so its cache carries our mark.
    """
    owner = getattr(model_engine, "cache_seq_interface", None) or getattr(model_engine, "model", None)
    return getattr(owner, "qwen35_vocab_size", None)


def _leave_room_for_drafts(executor: Any, config: Any) -> None:
    """Host fault: it lengthens `max_seq_len` for draft tokens, and then lets requests use that room.

    A step then overruns the KV cache, which ends the loop.
    """
    drafts = config.max_draft_len
    in_flight = 0 if executor.disable_overlap_scheduler else drafts + 1
    counted = get_num_extra_kv_tokens(config)
    executor.max_seq_len -= drafts + in_flight + counted
    if executor.max_seq_len < executor.model_engine.max_seq_len:  # The whole KV cache is the limit.
        executor.max_seq_len -= executor.kv_cache_manager.num_extra_kv_tokens - counted


def set_up_executor(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> None:
    original(executor, *args, **kwargs)
    engine = executor.model_engine
    if (vocab_size := _our_vocab_size(engine)) is None:
        return
    speculation = getattr(engine.model, "speculation", None)
    ours = speculation and speculation.sampler
    kind, slots = getattr(engine.model, "sampler_class", Sampler), executor.max_num_active_requests
    put_in_front(executor.sampler, ours or AfterModel(kind(slots, vocab_size, current_device())))
    if speculation:
        _leave_room_for_drafts(executor, engine.spec_config)


def refuse_long_prompt(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """A worker whose KV cache is small lowers `max_seq_len`. Only this error tells the front end of that."""
    length, context = len(request.prompt_token_ids), getattr(worker, "max_seq_len", None)
    if context and _our_vocab_size(getattr(worker.engine, "model_engine", None)):
        attachment, _ = split_processors(request.sampling_params.logits_processor)
        if attachment and attachment.asks_for_context:
            raise RequestError(f"this is no fault: /v1/models asked, and {CONTEXT_LENGTH_IS} {context}")
        if length >= context:
            raise RequestError(f"the prompt has {length} tokens, and {CONTEXT_LENGTH_IS} {context}")
    return original(worker, request, *args, **kwargs)


def note_death(original: Callable[..., Any], executor: Any) -> None:
    """Wraps the loop's thread."""
    try:
        original(executor)
    except Exception as cause:
        if _our_vocab_size(executor.model_engine):
            executor.qwen35_death = f"{LOOP_DIED}: {type(cause).__name__}: {first_line(cause)}"
        raise


def answer_after_death(original: Callable[..., Any], helper: Any, *args: Any, **kwargs: Any) -> Any:
    """Host fault: once its loop has died, it goes on taking requests and answers none.

    This wraps the task that sends responses, which runs on.
    """
    result, worker = original(helper, *args, **kwargs), helper.worker
    if death := getattr(worker.engine, "qwen35_death", None):
        if waiting := list(worker._client_id_to_request_id.items()):
            helper.responses_handler(
                [LlmResponse(request_id=id_, error_msg=death, client_id=client) for client, id_ in waiting]
            )
        time.sleep(_POLL_SECONDS)  # The host's own wait now returns at once.
    return result
