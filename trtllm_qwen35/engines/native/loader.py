"""What `convert` must change for a native host's own loader."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...checkpoint.shards import read_scalar
from ...findings import Finding
from ...formats import NVFP4, PLAIN, Linear
from ...hosts.gpus import FP8_SM
from ...hosts.options.values import Options
from ...planning.modules import group_modules
from ...planning.plan import Plan
from ..base import Loader
from ..trtllm.kv_cache import why_no_fp8
from .checks.acceptance import architecture
from .labelling import best_labelling
from .nvfp4 import missing_kernel


def _sharing_a_scale(checkpoint: Checkpoint) -> Iterator[tuple[Linear, ...]]:
    """Yields the groups of linears to which the host gives one activation scale, the largest of theirs."""
    for module in group_modules(checkpoint, Options()):
        if module.is_experts:
            yield module.parts[0::3] + module.parts[1::3]
            yield module.parts[2::3]
        else:
            yield module.parts


class NativeLoader(Loader):
    is_strict = True

    def objections(self, plan: Plan) -> Iterable[Finding]:
        return architecture(plan)

    def with_input_scales(self, checkpoint: Checkpoint) -> tuple[Checkpoint, tuple[str, ...]]:
        """Fills in activation scales for linears that calibration missed, such as a rarely routed expert."""
        filled: dict[str, Linear] = {}
        for group in _sharing_a_scale(checkpoint):
            scales = [part.input_scale for part in group if part.input_scale]
            alike = len({(part.format, part.divides) for part in group}) == 1
            if alike and 0 < len(scales) < len(group):
                largest = scales[0]
                if not checkpoint.headers_only:
                    largest = max(scales, key=lambda scale: group[0].factor(read_scalar(scale)))
                filled |= {
                    part.name: part._replace(input_scale=largest) for part in group if not part.input_scale
                }
        if not filled:
            return checkpoint, ()
        tensors = checkpoint.tensors
        linears = {name: filled.get(name, linear) for name, linear in tensors.linears.items()}
        experts = {
            stem: tuple(filled.get(p.name, p) for p in parts) for stem, parts in tensors.experts.items()
        }
        return replace(checkpoint, tensors=replace(tensors, linears=linears, experts=experts)), tuple(filled)

    def why_decoded(self, plan: Plan, beside: list[Linear]) -> dict[str, str]:
        checkpoint, gpu, reasons = plan.checkpoint, plan.target.gpu, super().why_decoded(plan, beside)
        for module in plan.modules:
            if module.runs_as is NVFP4 and (gap := missing_kernel(plan, module)):
                reasons |= {part.name: gap.text for part in module.parts}
            elif module.runs_as not in (NVFP4, PLAIN) and gpu and gpu.sm < FP8_SM:
                reason = f"the host has no kernel for {module.runs_as.name} on SM{gpu.sm}"
                reasons |= {part.name: reason for part in module.parts}
        kept = {checkpoint.label_of(p) for p in checkpoint.all_linears() if p.name not in reasons}
        in_the_head = checkpoint.mtp.linears if checkpoint.mtp else {}
        for linear in beside:
            fits = linear.name in in_the_head and checkpoint.label_of(linear) in kept
            if linear.format is not PLAIN and not fits:
                reasons[linear.name] = "the host loads these only unquantized"
        return reasons

    def drops_kv_cache(self, plan: Plan) -> bool:
        """The host can't be told to ignore a declared FP8 cache, and long prompts need chunks."""
        return bool(why_no_fp8(plan.with_options(chunked_prefill=True)))

    def labels_as_mixed(self, plan: Plan) -> bool:
        return best_labelling(plan.checkpoint, plan.target.host.release).mixed
