"""The kernels of a host with its own Qwen3.5. Read from its source, never run."""

from ...checkpoint import Checkpoint
from ...checkpoint.layout import LM_HEAD
from ...formats import FP8_BLOCK, FP8_TENSOR, nvfp4
from ...hosts.capabilities import SINCE
from ...planning.choice import Obstacle, Reason
from ...planning.modules import ModuleSpec, ParallelStyle
from ...planning.target import Target
from ..trtllm.kernels import HostKernel
from .labelling import best_labelling


def _why_head_is_decoded(checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> str:
    sms = (100, 103, 120) if target.host.nvfp4_head_on_sm120 else (100, 103)
    weight_only = checkpoint.label_of(module.parts[0]) == nvfp4.WEIGHT_ONLY_LABEL
    if not weight_only or (target.gpu and target.gpu.sm not in sms):
        text = f"the host keeps lm_head quantized only as weight-only NVFP4 on SM{'/'.join(map(str, sms))}"
        if weight_only and target.gpu and target.gpu.sm == 120 and target.host.nvfp4_head_on_sm120 is None:
            text += f" (SM120 was added, and {SINCE['nvfp4_head_on_sm120'].doubt})"
        return text
    if target.options.attention_dp or checkpoint.config.vocab_size % target.options.tp_size:
        return "the host keeps lm_head quantized only where it divides the vocabulary evenly among ranks"
    return ""


class NativeKernel(HostKernel):
    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        """Returns why the host itself decodes a module, or loads it only after `convert` has decoded it."""
        labelling = best_labelling(checkpoint, target.host.release)
        if text := labelling.obstacles.get(module.name):
            return Obstacle(Reason.NEEDS_CONVERT, text)
        if module.name == LM_HEAD and (text := _why_head_is_decoded(checkpoint, module, target)):
            return Obstacle(Reason.UNSUPPORTED, text)
        if module.style in (ParallelStyle.IN_PROJ_QKVZ, ParallelStyle.IN_PROJ_BA):
            fused_as_fp8 = module.style is ParallelStyle.IN_PROJ_QKVZ and module.stored is FP8_TENSOR
            if module.stored is FP8_BLOCK or (labelling.mixed and not fused_as_fp8):
                return Obstacle(Reason.UNSUPPORTED, "the host decodes these when it fuses them")
        return None
