"""What planning knows of llama.cpp."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...checkpoint.chat_template import ChatStyle
from ...checks import requests
from ...findings import Finding, Severity, refusal, size
from ...planning.footprint import basic_memory
from ...planning.kernel import Kernel
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ...planning.planner import plan_on
from ...planning.target import Target
from ..base import Capacity, Lines, ServingEngine, Tuner
from ..requests import Goal, RecipeRequest, ServingRequest
from . import checks as own_checks
from . import llama_server
from .kernels import GgufKernel, GgufType
from .slots import plan_slots

_BATCH_SIZES = {Goal.THROUGHPUT: (16, 8, 4, 2, 1), None: (4, 2, 1), Goal.LATENCY: (1,)}


class LlamaCppTuner(Tuner):
    def candidates(self, checkpoint: Checkpoint, gpus: int) -> Iterator[Plan]:
        target = self.target.with_options(tp_size=gpus, max_seq_len=self.request.context)
        plan = plan_on(self.engine, checkpoint, target)
        for batch in _BATCH_SIZES[self.request.goal]:
            slots = plan_slots(plan.with_options(max_batch_size=batch))
            if slots.fits or batch == 1:
                yield plan.with_options(max_batch_size=batch, max_seq_len=slots.context)

    def lines(self, plan: Plan) -> Lines:
        slots, gpus = plan_slots(plan), plan.target.options.tp_size
        if gpus > 1:
            yield f"tensor_parallel_size: {gpus}", "GPUs that share the weights"
        yield f"max_batch_size: {slots.count}", f"each reserves {size(slots.state_per_sequence)} of state"
        yield f"max_seq_len: {slots.context}", f"each sequence reserves {size(slots.kv_per_token)} a token"


class LlamaCppEngine(ServingEngine):
    launcher = f"{__package__}.launch:serve"
    checks = (
        Check(requests.vision),
        Check(own_checks.geometry),
        Check(own_checks.memory),
        Check(own_checks.prompt_cache),
    )

    def kernels(self, target: Target) -> Sequence[Kernel]:
        return [GgufKernel(kind) for kind in GgufType]

    def resolve(self, plan: Plan) -> Target:
        return plan.target.with_options(state_dtype="float32")

    def reuses_prefixes(self, plan: Plan) -> bool:
        wish = plan.target.options.block_reuse
        return llama_server.build_number() >= llama_server.SAFE_PROMPT_CACHE if wish is None else wish

    def memory(self, plan: Plan) -> Memory:
        """Counts the KV cache as Q8_0, at 8.5 bits per value, where an FP8 cache is asked for."""
        basic = basic_memory(plan)
        is_quantized = plan.target.options.kv_dtype == "fp8"
        return replace(basic, kv_per_token=basic.kv_per_token * 17 // 32) if is_quantized else basic

    def describe(self, target: Target) -> str:
        return "llama.cpp"

    def check_request(
        self, request: ServingRequest, target: Target, style: ChatStyle | None
    ) -> Iterator[Finding]:
        return llama_server.ignored_options(request.file, request.flags)

    def check_installation(self, request: ServingRequest, target: Target) -> Iterator[Finding]:
        if unusable := llama_server.why_unusable():  # With --gpu, the question may be about another machine.
            yield replace(unusable, severity=Severity.NOTE, forceable=False) if request.gpu else unusable

    def capacity(self, plan: Plan) -> Capacity:
        slots, kv_dtype = plan_slots(plan), "Q8_0" if plan.target.options.kv_dtype == "fp8" else "float16"
        serves = (
            f"{slots.count} sequences of {slots.context} tokens, in {size(slots.nbytes)} with the weights"
        )
        return Capacity(kv_dtype, slots.count, slots.context, None, {"serves": serves})

    def tuner(self, target: Target, request: RecipeRequest) -> Tuner:
        if request.mtp or request.eagle3:
            message = "we don't speculate on llama.cpp"
            raise refusal("speculation-unsupported", message, "leave out --mtp and --eagle3")
        return LlamaCppTuner(self, target, request)
