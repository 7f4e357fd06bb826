"""An EAGLE3 draft in the Llama layout that SpecForge and ModelOpt write."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictInt

from ..findings import first_few, refusal
from ..formats import TensorInfo
from .files import Json, read_json
from .shards import read_headers
from .validation import DEFAULT_IF_NULL, Section, Validator

FIX = "use an EAGLE3 draft that was trained for this model, in the layout of SpecForge or ModelOpt"
_Size = Annotated[int, Field(gt=0, strict=True, description="a whole number above 0")]
_SizeOr0 = Annotated[int, Field(default=0, ge=0, strict=True, description="a whole number"), DEFAULT_IF_NULL]
_UNUSED = ("t2d", "embed_tokens.weight")  # the target's embedding serves


class EagleConfig(BaseModel):
    eagle_aux_hidden_state_layer_ids: Annotated[
        list[StrictInt], Field(default=[], description="a list of layer numbers"), DEFAULT_IF_NULL
    ]


class Config(BaseModel):
    model_type: Literal["llama"] = Field(description='"llama"')
    hidden_size: _Size
    intermediate_size: _Size
    vocab_size: _Size
    num_attention_heads: _Size
    num_key_value_heads: _SizeOr0
    head_dim: _SizeOr0
    draft_vocab_size: _SizeOr0
    num_hidden_layers: Literal[1] = Field(description="1")
    norm_before_residual: Literal[False] = Field(False, description="false")
    rope_theta: Annotated[float, Field(default=10000.0, gt=0, description="a number"), DEFAULT_IF_NULL]
    rope_scaling: Section
    rope_parameters: Section
    eagle_config: Annotated[
        EagleConfig, Field(default=EagleConfig(), description="an object"), DEFAULT_IF_NULL
    ]


def host_name(name: str) -> str:
    """ModelOpt calls the one layer `layers.0`."""
    return name.removeprefix("model.").replace("layers.0.", "midlayer.")


@dataclass(frozen=True)
class Eagle3Draft:
    folder: Path
    config: Config
    tensors: dict[str, TensorInfo] | None
    """The tensors by the host's names, or None for a draft in a pickle, which has no header to read."""

    @property
    def head_dim(self) -> int:
        return self.config.head_dim or self.config.hidden_size // self.config.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.config.num_key_value_heads or self.config.num_attention_heads

    @property
    def draft_vocab_size(self) -> int:
        return self.config.draft_vocab_size or self.config.vocab_size

    @property
    def rope_theta(self) -> float:
        return self.config.rope_parameters.get("rope_theta") or self.config.rope_theta

    @property
    def rope_scaling(self) -> Json | None:
        scaling = self.config.rope_scaling or self.config.rope_parameters
        return None if scaling.get("rope_type", scaling.get("type", "default")) == "default" else scaling

    @property
    def captured_layers(self) -> tuple[int, ...] | None:
        """The target's layers whose outputs it was trained on; None for EAGLE3's usual three."""
        return tuple(self.config.eagle_config.eagle_aux_hidden_state_layer_ids) or None

    def shapes(self, captured: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the name and shape of each tensor that the draft has with that many captured layers."""
        width, inner, layer = self.config.hidden_size, self.config.intermediate_size, "midlayer"
        queries, keys = self.config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield f"{layer}.self_attn.{name}_proj.weight", (rows, 2 * width)
        yield f"{layer}.self_attn.o_proj.weight", (width, queries)
        yield f"{layer}.mlp.gate_proj.weight", (inner, width)
        yield f"{layer}.mlp.up_proj.weight", (inner, width)
        yield f"{layer}.mlp.down_proj.weight", (width, inner)
        for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            yield f"{layer}.{norm}.weight", (width,)
        yield "norm.weight", (width,)
        if captured > 1:
            yield "fc.weight", (width, captured * width)
        if self.draft_vocab_size != self.config.vocab_size:
            yield "d2t", (self.draft_vocab_size,)
        if self.draft_vocab_size != self.config.vocab_size or "lm_head.weight" in (self.tensors or ()):
            yield "lm_head.weight", (self.draft_vocab_size, width)

    def tensor_faults(self, captured: int) -> str:
        """Returns how the tensors differ from what the config calls for, or an empty string."""
        if self.tensors is None:
            return ""
        expected = dict(self.shapes(captured))
        if missing := [name for name in expected if name not in self.tensors]:
            return f"it lacks {first_few(missing)}"
        if others := [name for name in self.tensors if name not in (*expected, *_UNUSED, "d2t")]:
            return f"the host's EAGLE3 model has no place for {first_few(others)}"
        wrong = (name for name, shape in expected.items() if self.tensors[name].shape != shape)
        return first_few([f"{self.tensors[name]} should be {list(expected[name])}" for name in wrong], 2)


def read_draft(folder: Path) -> Eagle3Draft:
    file = folder / "config.json"
    if not file.is_file():
        raise refusal("draft-invalid", "the draft's folder has no config.json", FIX, folder)
    raw = read_json(file)
    if "speculators_config" in raw:
        message = "this draft is in the layout of vLLM's Speculators, which the host can't load"
        raise refusal("draft-invalid", message, FIX, file)
    config = Validator("draft-invalid", FIX, file).parse(Config, raw)
    pickled = any(folder.glob("*.bin")) and not any(folder.glob("*.safetensors"))
    tensors = None if pickled else {host_name(tensor.name): tensor for tensor in read_headers(folder)}
    return Eagle3Draft(folder, config, tensors)
