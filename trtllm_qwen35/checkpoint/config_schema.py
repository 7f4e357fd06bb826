"""What config.json may say of the text model. Each model is one group of keys."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from .validation import DEFAULT_IF_EMPTY, DEFAULT_IF_NULL, Section

MAX_LAYERS, MAX_EXPERTS, MAX_DIMENSION = 1024, 4096, 1 << 26


def _unquote(value: object) -> object:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        raise ValueError("a boolean is not a number")
    return float(value) if isinstance(value, str) else value


def up_to(limit: int) -> Any:
    return Field(ge=1, le=limit, description=f"a whole number from 1 to {limit}")


_NUMERIC = BeforeValidator(_unquote)
Count = Annotated[int, up_to(MAX_DIMENSION), _NUMERIC]
ExpertCount = Annotated[int, up_to(MAX_EXPERTS), _NUMERIC]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a positive number"), _NUMERIC]
Fraction = Annotated[float, Field(gt=0, le=1, description="a positive number, at most 1"), _NUMERIC]
NoScale = Annotated[
    None, Field(description="absent, since the engines would each scale attention differently")
]


class Sizes(BaseModel):
    vocab_size: Count
    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    linear_num_key_heads: Count
    linear_num_value_heads: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_conv_kernel_dim: Count
    max_position_embeddings: Count


class Dense(BaseModel):
    intermediate_size: Count


class Experts(BaseModel):
    num_experts: ExpertCount
    num_experts_per_tok: ExpertCount
    moe_intermediate_size: Count
    shared_expert_intermediate_size: Count


class Layers(BaseModel):
    num_hidden_layers: Annotated[int, up_to(MAX_LAYERS), _NUMERIC]
    rms_norm_eps: Annotated[Positive, DEFAULT_IF_NULL] = 1e-6


class RegularLayers(BaseModel):
    full_attention_interval: Annotated[Count, DEFAULT_IF_NULL] = 4


class RopeSections(BaseModel):
    rope_parameters: Section
    rope_scaling: Section


class Rope(BaseModel):
    rope_type: Literal["default", "mrope", "yarn"] = Field("default", description="default or yarn")
    partial_rotary_factor: Annotated[Fraction, DEFAULT_IF_NULL] = 0.25
    rope_theta: Positive


class Yarn(BaseModel):
    """A default stands for a key that is not set."""

    attention_factor: NoScale = None
    mscale: NoScale = None
    mscale_all_dim: NoScale = None
    factor: Positive
    original_max_position_embeddings: Annotated[Count, DEFAULT_IF_NULL] = 0
    beta_fast: Annotated[Positive, DEFAULT_IF_EMPTY] = 0
    beta_slow: Annotated[Positive, DEFAULT_IF_EMPTY] = 0
