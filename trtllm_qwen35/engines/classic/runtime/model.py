"""One class for all four architectures: text requests run the same decoder in each."""

import copy
import functools
from contextlib import AbstractContextManager
from typing import Any

from tensorrt_llm._torch.models import modeling_qwen3_next, modeling_speculative
from tensorrt_llm._torch.models.modeling_qwen3_next import Qwen3NextForCausalLM, Qwen3NextSparseMoeBlock

from ....checkpoint.config import LINEAR_ATTENTION
from ....checkpoint.layout import MTP_LAYER
from ....checks import check_plan
from ....findings import refusal, stop_on_errors
from ....hosts.patching import replacing
from ....layers.humming.modules import HummingLinear
from ....planning.choice import Provider
from ....planning.modules import ModuleSpec
from ....planning.plan import Plan
from ....sampling.sampler import Sampler
from ...trtllm.drafting import Drafting, drafting, eagle3_draft
from .config import QWEN3_NEXT, copy_with, plan_for
from .humming import RoutedExperts, use_humming
from .layers import Attention, DenseMlp, GatedDeltaNet, LinearAttentionLayer
from .loading import load_modules, load_planned
from .moe import PackedMoeBlock
from .quantization import configure_linear, quant_config_for
from .speculation import eagle3, methods, mtp
from .state import RecurrentState
from .steps import listen


def _moe_block(modules: dict[str, ModuleSpec], model_config: Any, aux_stream: Any, layer_idx: int) -> Any:
    is_draft = layer_idx == model_config.pretrained_config.num_hidden_layers
    module = modules[f"{MTP_LAYER}.mlp.experts" if is_draft else f"model.layers.{layer_idx}.mlp.experts"]
    if module.kernel.provider is Provider.HUMMING:
        with replacing(create_moe=functools.partial(RoutedExperts, module)):
            return PackedMoeBlock(model_config, aux_stream, layer_idx=layer_idx)
    # The host's experts take their class and format from the model's quant config, so they get their own.
    experts_config = copy_with(model_config, quant_config=quant_config_for(module, model_config.quant_config))
    block = Qwen3NextSparseMoeBlock(experts_config, aux_stream, layer_idx=layer_idx)
    for linear in (block.shared_expert.gate_up_proj, block.shared_expert.down_proj):
        linear.quant_config = model_config.quant_config
    return block


def _with_draft_model(plan: Plan) -> AbstractContextManager[None]:
    build = modeling_speculative.get_draft_model
    if drafting(plan) is Drafting.MTP:
        build = mtp.draft_model
    elif draft := eagle3_draft(plan):
        build = functools.partial(eagle3.draft_model, draft, build)
    return replacing(get_draft_model=build)


class Qwen35ForCausalLM(Qwen3NextForCausalLM):
    def __init__(self, model_config: Any) -> None:
        plan = plan_for(model_config)
        stop_on_errors(check_plan(plan), force=plan.target.switches.force)
        # The host gives a model the hybrid cache only under this name. The caller's config must
        # stay as it is, because the host builds a model from it twice.
        config = copy.copy(model_config.pretrained_config)
        config.architectures = [QWEN3_NEXT]
        model_config = copy_with(model_config, pretrained_config=config, skip_create_weights_in_init=True)
        # Layers register themselves in these tables, and refuse to register twice.
        model_config.extra_attrs = {
            k: v for k, v in model_config.extra_attrs.items() if not k.endswith("_layers")
        }
        modules = {module.name: module for module in plan.modules}
        layer_types = modeling_qwen3_next.ALL_DECODER_LAYER_TYPES | {LINEAR_ATTENTION: LinearAttentionLayer}
        with (
            _with_draft_model(plan),
            replacing(
                ALL_DECODER_LAYER_TYPES=layer_types,
                Qwen3NextAttention=Attention,
                Qwen3NextGatedDeltaNet=GatedDeltaNet,
                Qwen3NextSparseMoeBlock=functools.partial(_moe_block, modules)
                if config.num_experts
                else DenseMlp,
            ),
        ):
            super().__init__(model_config)
        self.plan, self.loaded = plan, False
        self.recurrent_state: RecurrentState | None = None
        self.sampler_class = Sampler
        self.qwen35_vocab_size = config.vocab_size
        self.speculation = self._set_up_speculation()
        for layer in (*self.model.layers, *(self.mtp.layers if plan.loads_mtp else ())):
            # Each block all-reduces its own output. Fusion would leave that to the next norm's kernel, which
            # also multiplies by the stored weight as it is, whereas Qwen3.5 stores w - 1.
            layer.fusion_config.PRE_MOE_FUSION = layer.fusion_config.POST_MOE_FUSION = False
            layer.disable_attn_allreduce = model_config.mapping.tp_size == 1
        for module in plan.modules:
            if module.is_experts:
                continue
            if module.kernel.provider is Provider.HUMMING:
                use_humming(self.get_submodule(module.name), HummingLinear(module))
            else:
                configure_linear(self.get_submodule(module.name), module, model_config.quant_config)

    def _set_up_speculation(self) -> methods.Speculator | None:
        method = drafting(self.plan)
        if method is Drafting.MTP:
            self.mtp = self.draft_model.mtp_layers[0]
        elif method is Drafting.EAGLE3:
            listen(self, eagle3.CapturedStates(self.config.dtype).share)
        else:
            return methods.NGramSpeculator(self) if method else None
        return methods.OneModelSpeculator(self)

    def local_modules(self, kind: type) -> list[Any]:
        """Returns this pipeline stage's modules of a kind. The host strips the others' weights."""
        found = (module for module in self.modules() if isinstance(module, kind))
        return [module for module in found if not getattr(module, "_weights_removed", False)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("multimodal_params"):  # the host's model would answer without them
            message = "images reached a worker that was started without TRTLLM_QWEN35_VISION"
            raise refusal("media-refused", message, "set TRTLLM_QWEN35_VISION=1 on every node")
        return super().forward(*args, **kwargs)

    def load_weights(self, weights: Any) -> None:
        load_planned(self, self.plan, weights)
        self.loaded = True

    def load_draft_weights(self, weights: Any) -> None:
        eagle3.load_draft(self, weights)

    def post_load_weights(self) -> None:
        # `load_format: dummy` only fills parameters, and Humming's have no shape until they load.
        if not self.loaded:
            load_modules(self, self.plan, self.plan.modules_of(Provider.HUMMING))
        # Each layer applies the next one's input norm. Hosts link them at different moments.
        layers = self.model.layers
        norms = [layer.input_layernorm for layer in layers[1:]]
        for layer, norm in zip(layers, (*norms, self.model.norm), strict=True):
            layer.next_layer_layernorm = norm
