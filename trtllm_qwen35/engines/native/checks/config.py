"""How a native host reads config.json: as it is written, without the repairs of `checkpoint/config.py`.

It has two routes. From the release that serves images, a multimodal `model_type` goes to Transformers'
own Qwen3.5 config. Otherwise the text section is flattened into a Qwen3-Next config.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ....checkpoint import Checkpoint
from ....checkpoint.config import (
    ARCHITECTURES,
    NOT_NULLABLE,
    ROPE_KEYS,
    declared_architecture,
    has_mrope,
    saved_rope,
    text_section,
)
from ....checkpoint.files import Json
from ....checkpoint.layout import EMBEDDING, LM_HEAD
from ....findings import first_few
from ....formats import Linear
from ....hosts.capabilities import SINCE
from ....planning.plan import Plan

_MULTIMODAL = tuple(name for name in ARCHITECTURES if name.endswith("ForConditionalGeneration"))
_MULTIMODAL_TYPES = ("qwen3_5", "qwen3_5_moe")


@dataclass(frozen=True)
class Doubt:
    """A cause that may not hold on this release."""

    text: str

    def __str__(self) -> str:
        return self.text


def _is_flattened(plan: Plan, raw: Json) -> bool:
    composite = declared_architecture(raw) in _MULTIMODAL or ("text_config" in raw and "vision_config" in raw)
    return not (plan.target.host.vision and raw.get("model_type") in _MULTIMODAL_TYPES and composite)


def _route(plan: Plan, raw: Json) -> Iterator[str]:
    checkpoint, architecture = plan.checkpoint, declared_architecture(raw)
    flattened = _is_flattened(plan, raw)
    multimodal = architecture in _MULTIMODAL or not (flattened or architecture)
    if multimodal != (text_section(raw) is not raw):
        yield "it looks for text_config by the architecture's name, and here they disagree"
        return
    if flattened:
        return
    moe = bool(checkpoint.config.num_experts)
    if (raw["model_type"] == "qwen3_5_moe") != moe:
        kind = "MoE" if moe else "dense"
        yield f"it chooses the model by model_type, and {raw['model_type']} is not this {kind} one"
    if plan.target.options.native_vision:
        if checkpoint.vision is None or "vision_config" not in raw:
            yield "it builds the vision tower that the config names, and the checkpoint has none"
        elif checkpoint.vision.is_quantized:
            yield "it loads the vision tower only unquantized"


def _differs_from_embeddings(checkpoint: Checkpoint, head: Linear) -> bool:
    embeddings = checkpoint.tensors.plain[EMBEDDING]
    return not checkpoint.headers_only and head.weight.leading_bytes() != embeddings.leading_bytes()


def _tying(checkpoint: Checkpoint, text: Json) -> Iterator[str]:
    head = checkpoint.tensors.linears.get(LM_HEAD)
    if head is None and text.get("tie_word_embeddings") is not True:
        yield "it reads tie_word_embeddings only from text_config, and would look for an lm_head"
    elif head and text.get("tie_word_embeddings") is True and _differs_from_embeddings(checkpoint, head):
        yield "it would tie lm_head to the embeddings, and ignore the stored one"


def _types(checkpoint: Checkpoint, text: Json) -> Iterator[str]:
    settings, rope = checkpoint.config.settings(), saved_rope(text)
    wrong = [key for key in NOT_NULLABLE if key in text and text[key] is None]
    counts = [key for key, value in settings.items() if type(value) is int]
    if text.get("layer_types") is None:
        counts.append("full_attention_interval")
    wrong += [key for key in counts if key in text and type(text[key]) is not int]
    reals = ("rms_norm_eps", *checkpoint.config.rope_parameters().keys() - {"rope_type"})
    wrong += [key for key in sorted(reals) if isinstance((text | rope).get(key), str)]
    if "partial_rotary_factor" in text | rope and (text | rope)["partial_rotary_factor"] is None:
        wrong.append("partial_rotary_factor")
    if wrong:
        keys = first_few(list(dict.fromkeys(wrong)))
        yield f"it converts no quoted number, decimal count or null, as in {keys}"


def _dtype(plan: Plan, raw: Json, text: Json) -> Iterator[str | Doubt]:
    written = [part.get("dtype") or part.get("torch_dtype") for part in (text, raw)]
    flattened = _is_flattened(plan, raw)
    if any(str(name).startswith("torch.") for name in written[: 1 if flattened else 2]):
        yield 'it takes no "torch." before a dtype'
    elif written[0] == "float32":
        yield "it runs in the config's dtype, float32, which its kernels don't take"
    elif written[0] is None and flattened:
        yield Doubt(
            "it reads the dtype only beside the text model's sizes, and some releases fail without one"
        )


def _rope_values(plan: Plan, raw: Json, text: Json) -> Iterator[str]:
    """Yields the RoPE values that the host would read differently from us.

    We take each from `rope_scaling`, or else from `rope_parameters`, or else from the top level.
    """
    parameters, scaling = text.get("rope_parameters") or {}, text.get("rope_scaling") or {}
    if not _is_flattened(plan, raw):  # Transformers 5 puts `rope_scaling` in the place of the other section
        read = text | (scaling or parameters)
    else:
        read = parameters | text | (scaling if plan.target.host.transformers_5 else {})
    for key, default in zip(ROPE_KEYS, (10000, 0.25), strict=True):
        value, right = read.get(key, default), getattr(plan.checkpoint.config, key)
        if isinstance(value, int | float) and value != right:
            yield f"it would take {key} to be {value}, not {right}, from where the config has it"


def _rope_type(plan: Plan, text: Json) -> Iterator[str | Doubt]:
    host, rope = plan.target.host, saved_rope(text)
    if has_mrope(rope):
        return
    if "mrope" in (rope.get("type"), rope.get("rope_type")):
        yield "it needs mrope_section where the RoPE type is mrope"
    elif plan.checkpoint.config.yarn:
        if not host.transformers_5 and not rope.get("original_max_position_embeddings"):
            yield "it would take YaRN's missing original_max_position_embeddings to be 1024"
    elif "default" in (rope.get("type"), rope.get("rope_type")):
        if host.plain_rope is None:
            yield Doubt(f"it may not know the RoPE type default without mRoPE ({SINCE['plain_rope'].doubt})")
        elif not host.plain_rope:
            yield "it does not know the RoPE type default without mRoPE"


def config_causes(plan: Plan) -> Iterator[str | Doubt]:
    """Yields each way in which the host would fail on the config, or read another model from it."""
    checkpoint, raw = plan.checkpoint, plan.checkpoint.raw_config
    text = text_section(raw)
    yield from _route(plan, raw)
    yield from _tying(checkpoint, text)
    yield from _types(checkpoint, text)
    yield from _dtype(plan, raw, text)
    yield from _rope_values(plan, raw, text)
    yield from _rope_type(plan, text)
