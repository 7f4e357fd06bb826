"""What planning knows of the embedded engine."""

import functools
from collections.abc import Iterator, Sequence

from ...checkpoint.chat_template import ChatStyle
from ...checks import requests, weights
from ...findings import Finding, note
from ...hosts.gpus import OLDEST_SM
from ...planning.footprint import basic_memory
from ...planning.humming import HummingKernel
from ...planning.kernel import Kernel
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ...planning.target import Target
from ..base import ServingEngine
from ..requests import ServingRequest
from . import checks as own_checks
from .kernels import DecodeEachStep


class EmbeddedEngine(ServingEngine):
    launcher = f"{__package__}.launch:serve"
    checks = (
        Check(functools.partial(weights.dequantized, is_expected=True)),
        Check(weights.not_loaded),
        Check(requests.vision),
        Check(own_checks.old_gpu),
        Check(own_checks.memory),
    )

    def kernels(self, target: Target) -> Sequence[Kernel]:
        return (HummingKernel(checks_dtype=True), DecodeEachStep()) if target.gpu else (DecodeEachStep(),)

    def resolve(self, plan: Plan) -> Target:
        """Chooses float16 on GPUs that are too old for TensorRT-LLM, since they have no BF16."""
        target = plan.target
        is_old = target.gpu is not None and target.gpu.sm < OLDEST_SM
        return target.with_options(dtype="float16") if is_old and target.options.dtype == "auto" else target

    def memory(self, plan: Plan) -> Memory:
        return basic_memory(plan)

    def describe(self, target: Target) -> str:
        return "the embedded engine"

    def check_request(
        self, request: ServingRequest, target: Target, style: ChatStyle | None
    ) -> Iterator[Finding]:
        if not (request.backend or request.assumes_host or target.host.release):
            message = (
                "TensorRT-LLM is not installed, so this checks the embedded engine, which `serve` runs here"
            )
            yield note("not-checked", message, "to check for TensorRT-LLM, name a release: --trtllm 1.2.1")
