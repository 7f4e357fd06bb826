"""config.json, nested or flat, read without Transformers."""

from dataclasses import dataclass
from pathlib import Path

from ..findings import Qwen35Error
from . import config_schema as schema
from .config_schema import MAX_DIMENSION as MAX_DIMENSION
from .config_schema import MAX_EXPERTS as MAX_EXPERTS
from .config_schema import MAX_LAYERS as MAX_LAYERS
from .files import Json, local_folder, read_json
from .validation import Validator

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
ARCHITECTURES = (
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
)
LINEAR_ATTENTION, FULL_ATTENTION = "linear_attention", "full_attention"

_FIX = "set {key} as in the config.json of the model that this one was made from"
# Settings that change the arithmetic. Every released model has one of these values, or none.
FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "attention_bias": (False,),
    "norm_topk_prob": (True,),
}
NOT_NULLABLE = ("hidden_act", "attention_bias", "norm_topk_prob", "rms_norm_eps", "num_experts")
"""We take a null in these for the default. Transformers 5 or a native host fails on it."""
ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class TextConfig:
    """The text model. Fields have the names that Transformers gives them."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    max_position_embeddings: int
    layer_types: tuple[str, ...]
    rms_norm_eps: float
    rope_theta: float
    partial_rotary_factor: float
    yarn: tuple[tuple[str, float], ...]
    tie_word_embeddings: bool
    dtype: str
    intermediate_size: int = 0
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    @property
    def key_dim(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_dim(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_dim + self.value_dim

    @property
    def longest_context(self) -> int:
        """YaRN counts too, since Qwen's instructions for it leave `max_position_embeddings` as it was."""
        yarn = dict(self.yarn)
        stretched = yarn["factor"] * yarn["original_max_position_embeddings"] if yarn else 0
        return max(int(min(stretched, MAX_DIMENSION)), self.max_position_embeddings)

    @property
    def full_attention_interval(self) -> int | None:
        """N if every Nth layer, and no other, has full attention and the last is one of them."""
        interval = self.num_hidden_layers // max(self.layer_types.count(FULL_ATTENTION), 1)
        regular = _regular_layers(self.num_hidden_layers, interval)
        return interval if self.layer_types == regular and regular[-1] == FULL_ATTENTION else None

    def settings(self) -> Json:
        """Keywords that Transformers' Qwen3.5 and every Qwen3-Next config class agree on."""
        mlp = schema.Experts.model_fields if self.num_experts else schema.Dense.model_fields
        keys = (*schema.Sizes.model_fields, *schema.Layers.model_fields, "tie_word_embeddings", *mlp)
        return {key: getattr(self, key) for key in keys} | {"layer_types": list(self.layer_types)}

    def rope_parameters(self) -> Json:
        """Returns the RoPE settings as Transformers 5 spells them."""
        return {
            "rope_type": "yarn" if self.yarn else "default",
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            **dict(self.yarn),
        }

    def qwen3_next_settings(self) -> Json:
        """The same model as keywords for a Qwen3-Next config. For text, mRoPE is plain RoPE."""
        return {
            "intermediate_size": self.moe_intermediate_size,
            "num_experts": 0,
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "rope_scaling": {"rope_type": "yarn", **dict(self.yarn)} if self.yarn else None,
        } | self.settings()


def _regular_layers(count: int, interval: int) -> tuple[str, ...]:
    return tuple(LINEAR_ATTENTION if (i + 1) % interval else FULL_ATTENTION for i in range(count))


def declared_architecture(raw: Json) -> str:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def names_qwen3_5(raw: Json) -> bool:
    """Whether the architecture or the model type is Qwen3.5's. Heads and drafts count as other models.

    Either name is enough, since re-saves often get one wrong.
    """
    architecture = declared_architecture(raw)
    if architecture in ARCHITECTURES:
        return True
    plausible = not architecture or architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
    return raw.get("model_type") in MODEL_TYPES and plausible and "draft_vocab_size" not in raw


def qwen3_5_folder(source: object, revision: str | None = None) -> Path | None:
    """The local folder of `source` if it holds a Qwen3.5 model. Other models never raise here."""
    folder = local_folder(source, revision)
    try:
        return folder if folder and names_qwen3_5(read_json(folder / "config.json")) else None
    except Qwen35Error:
        return None


def text_section(raw: Json) -> Json:
    nested = raw.get("text_config")
    return nested if isinstance(nested, dict) else raw


def _merged(base: Json, changes: Json) -> Json:
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def with_overrides(raw: Json, overrides: Json) -> Json:
    """Apply the host's `model_kwargs`, whether they are written for a nested config or a flat one."""
    flat = {key: value for key, value in overrides.items() if key != "text_config"}
    text = _merged(text_section(raw), _merged(flat, text_section(overrides)))
    return text if text_section(raw) is raw else raw | {"text_config": text}


def _layer_types(validator: Validator, text: Json, count: int) -> tuple[str, ...]:
    listed = text.get("layer_types")
    if listed is None:
        return _regular_layers(count, validator.parse(schema.RegularLayers, text).full_attention_interval)
    known = isinstance(listed, list) and all(kind in (LINEAR_ATTENTION, FULL_ATTENTION) for kind in listed)
    if not known or len(listed) != count:
        expected = f"a list of {count} times {LINEAR_ATTENTION} or {FULL_ATTENTION}"
        raise validator.invalid(text, "layer_types", expected)
    return tuple(listed)


def saved_rope(text: Json) -> Json:
    """Both RoPE sections of a config that has been parsed, with the keys that we don't read."""
    return (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})


def has_mrope(rope: Json) -> bool:
    return "mrope_section" in rope or bool(rope.get("mrope_interleaved"))


def _rope(validator: Validator, text: Json, max_positions: int) -> Json:
    """Transformers 4 keeps these at the top level and in `rope_scaling`, 5 in `rope_parameters`."""
    values: Json = {key: text[key] for key in ROPE_KEYS if key in text}
    sections = validator.parse(schema.RopeSections, text)
    for section in (sections.rope_parameters, sections.rope_scaling):
        values |= {"rope_type" if name == "type" else name: value for name, value in section.items()}
    rope = validator.parse(schema.Rope, values)
    yarn: Json = {}
    if rope.rope_type == "yarn":
        yarn = validator.parse(schema.Yarn, values).model_dump(exclude_defaults=True)
        yarn.setdefault("original_max_position_embeddings", max_positions)
    return rope.model_dump(exclude={"rope_type"}) | {"yarn": tuple(yarn.items())}


def parse_config(raw: Json, place: object) -> TextConfig:
    text, validator = text_section(raw), Validator("config-invalid", _FIX, place)
    for key, allowed in FIXED.items():
        if text.get(key) is not None and text[key] not in allowed:
            raise validator.invalid(text, key, f"{allowed[0]!r}, as in every released Qwen3.5")
    sizes = validator.parse(schema.Sizes, text).model_dump()
    if text.get("num_experts"):
        sizes |= validator.parse(schema.Experts, text).model_dump()
        if sizes["num_experts_per_tok"] > sizes["num_experts"]:
            expected = f"a whole number from 1 to {sizes['num_experts']}"
            raise validator.invalid(text, "num_experts_per_tok", expected)
    else:
        sizes |= validator.parse(schema.Dense, text).model_dump()
    for heads, groups in (
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ):
        if sizes[heads] % sizes[groups]:
            raise validator.invalid(text, heads, f"a multiple of {groups}")
    layers = validator.parse(schema.Layers, text)
    # Released configs have the dtype only in `text_config`, and re-saves sometimes only outside it.
    dtypes = (part.get(key) for part in (text, raw) for key in ("dtype", "torch_dtype"))
    return TextConfig(
        layer_types=_layer_types(validator, text, layers.num_hidden_layers),
        rms_norm_eps=layers.rms_norm_eps,
        tie_word_embeddings=any(part.get("tie_word_embeddings") is True for part in (text, raw)),
        dtype=str(next(filter(None, dtypes), "bfloat16")).removeprefix("torch."),
        **_rope(validator, text, sizes["max_position_embeddings"]),
        **sizes,
    )


def stop_token_ids(raw: Json, generation: Json) -> tuple[int, ...]:
    """Every end-of-sequence id that the config or the generation config names."""
    found: list[object] = []
    for part in (generation, text_section(raw), raw):
        value = part.get("eos_token_id")
        found += value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(token for token in found if type(token) is int and token >= 0))
