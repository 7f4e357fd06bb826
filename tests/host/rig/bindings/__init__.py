"""The compiled classes that the host's serving loop uses, after their C++ in 1.3.0rc3."""

from .. import stubs
from . import llm_request, messages, schedulers

_STAND_INS = {
    "LlmRequestState": llm_request.State,
    "SamplingConfig": llm_request.RuntimeSamplingConfig,
    "executor.DecodingMode": messages.DecodingMode,
    "executor.FinishReason": messages.FinishReason,
    "executor.OutputConfig": messages.OutputConfig,
    "executor.Request": messages.Request,
    "executor.SamplingConfig": messages.SamplingConfig,
    "executor.deserialize_result": messages.deserialize_result,
    "internal.algorithms.CapacityScheduler": schedulers.CapacityScheduler,
    "internal.algorithms.MicroBatchScheduler": schedulers.MicroBatchScheduler,
    "internal.batch_manager.ContextChunkingConfig": schedulers.Chunking,
    "internal.batch_manager.LlmRequest": llm_request.LlmRequest,
    "internal.batch_manager.ReqIdsSet": schedulers.RequestIds,
}


def install():
    for name, stand_in in _STAND_INS.items():
        stubs.provide(f"tensorrt_llm.bindings.{name}", stand_in)
