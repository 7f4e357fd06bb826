"""A checkpoint as its JSON files and safetensors headers describe it."""

import dataclasses
import functools
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from ..findings import Finding, Qwen35Error
from ..formats import PLAIN, Format, Linear, TensorInfo, stored_bytes
from . import layout, metadata
from .config import TextConfig, parse_config, stop_token_ids, text_section, with_overrides
from .files import Json, find_folder, folder_stamp, no_collection, read_optional_json
from .identify import read_qwen3_5_config
from .inventory import Inventory, take_inventory, take_mtp_inventory
from .metadata import Metadata
from .names import Extra
from .other_tools import foreign_layout, mlx_label
from .parts import MtpHead
from .quantizers import stores_raw_zeros
from .respelling import respelled, stacked_refusal
from .shards import read_headers
from .tokenizer_files import end_token_ids
from .vision import VisionTower


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """`folder`, `config`, `architecture`, `has_vision` and `has_mtp` are public."""

    folder: Path
    config: TextConfig
    raw_config: Json
    """config.json, with the host's `model_kwargs` applied."""
    configured_stops: tuple[int, ...]
    metadata: Metadata
    tensors: Inventory
    vision: VisionTower | None
    mtp: MtpHead | None
    findings: tuple[Finding, ...]
    shards: tuple[Path, ...] = ()
    stacked_experts: bool = False
    """Quantized experts are stored in one tensor a layer, and are described here one by one."""
    headers_only: bool = False
    """The tensors' bytes are not here, as for a model on the Hub."""

    @cached_property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The stop tokens of the configs, the tokenizer and the chat template.

        They are read on first use, because tokenizer.json is large.
        """
        try:
            ends = end_token_ids(self.folder)
        except Qwen35Error:  # whoever needs the tokenizer reports that
            ends = []
        return tuple(dict.fromkeys((*self.configured_stops, *ends)))

    @property
    def has_vision(self) -> bool:
        return self.vision is not None

    @property
    def has_mtp(self) -> bool:
        return self.mtp is not None

    @cached_property
    def mtp_tensors(self) -> Inventory:
        """Raises if the head is not whole, which matters only to whoever drafts with it."""
        return take_mtp_inventory(self.config, self.mtp.tensors.values() if self.mtp else (), self.folder)

    @property
    def architecture(self) -> str:
        """The architecture that the tensors are, whatever the config names."""
        family = "Qwen3_5Moe" if self.config.num_experts else "Qwen3_5"
        return family + ("ForConditionalGeneration" if self.has_vision else "ForCausalLM")

    def label_of(self, linear: Linear) -> str:
        """The `quant_algo` that a linear's tensors call for; empty for an unquantized one."""
        return linear.format.label(linear, self.metadata.declared(linear.name))

    @property
    def state_dtype(self) -> str:
        """The recurrent state's dtype, which is float32 unless the config names a 16-bit one.

        A 16-bit state is rounded at every token, and slowly decaying heads add that up over a long reply.
        """
        named = str(text_section(self.raw_config).get("mamba_ssm_dtype")).removeprefix("torch.")
        return named if named in ("bfloat16", "float16") else "float32"

    @functools.cached_property
    def num_parameters(self) -> int:
        """The text model's parameter count, without the vision tower and the MTP head."""
        config, tensors = self.config, self.tensors
        per_expert = 3 * config.moe_intermediate_size * config.hidden_size
        experts = len(tensors.experts) * config.num_experts * per_expert
        linears = sum(linear.rows * linear.columns for linear in tensors.linears.values())
        return experts + linears + sum(math.prod(tensor.shape) for tensor in tensors.plain.values())

    def all_linears(self) -> Iterator[Linear]:
        yield from self.tensors.linears.values()
        for experts in self.tensors.experts.values():
            yield from experts

    def bytes_by_format(self) -> Counter[Format]:
        """The stored size of the text model."""
        total = Counter({PLAIN: sum(tensor.nbytes for tensor in self.tensors.plain.values())})
        for linear in self.tensors.linears.values():
            total[linear.format] += linear.nbytes
        for experts in self.tensors.experts.values():
            total[experts[0].format] += stored_bytes(experts)
        return total

    def __repr__(self) -> str:
        return f"<Checkpoint {self.architecture} at {self.folder}>"


def _inventory(
    config: TextConfig, stored: list[TensorInfo], declared: Metadata, folder: Path, stack: TensorInfo | None
) -> Inventory:
    """Where tensors can't be read, another tool's layout is the likelier cause than damage."""
    try:
        tensors = take_inventory(config, stored, folder)
    except Qwen35Error as refused:
        if foreign := foreign_layout(stored, declared.unknown, folder):
            raise Qwen35Error(foreign) from None
        if stack and ".experts." in str(refused):
            raise stacked_refusal(stack) from None
        raise
    if tensors.findings and (foreign := foreign_layout(stored, declared.unknown, folder)):
        raise Qwen35Error(foreign)
    return tensors


def read_checkpoint(
    folder: Path, overrides: Json | None = None, sizes: Mapping[Path, int] | None = None
) -> Checkpoint:
    """`overrides` are the host's `model_kwargs`.

    `sizes` says that the shards hold only their headers, and how large they really are.
    """
    raw_config = with_overrides(read_qwen3_5_config(folder), overrides or {})
    # This fails before the headers are read, which takes longer.
    parse_config(raw_config, folder / "config.json")
    with no_collection():
        checkpoint = describe(folder, raw_config, read_headers(folder, sizes))
    return dataclasses.replace(checkpoint, headers_only=sizes is not None)


def describe(folder: Path, raw_config: Json, stored: list[TensorInfo]) -> Checkpoint:
    config = parse_config(raw_config, folder / "config.json")
    declared = metadata.parse_metadata(raw_config, read_optional_json(folder / metadata.FILE))
    stored, stack = respelled(stored, config, stores_raw_zeros(metadata.inline_section(raw_config)))
    tensors = _inventory(config, stored, declared, folder, stack)
    vision, mtp = tensors.extras.get(Extra.VISION), tensors.extras.get(Extra.MTP)
    # One expert is sampled from each layer: the comparison only informs, and there can be 500 experts.
    sample = [*tensors.linears.values(), *(experts[0] for experts in tensors.experts.values())]
    return Checkpoint(
        folder=folder,
        config=dataclasses.replace(config, tie_word_embeddings=layout.LM_HEAD not in tensors.linears),
        raw_config=raw_config,
        configured_stops=stop_token_ids(raw_config, read_optional_json(folder / "generation_config.json")),
        metadata=declared,
        tensors=tensors,
        vision=VisionTower(vision, folder, raw_config, config) if vision else None,
        mtp=MtpHead(mtp) if mtp else None,
        findings=(
            *tensors.findings,
            *mlx_label(stored, folder),
            *metadata.compare_with_tensors(declared, sample),
        ),
        shards=tuple(dict.fromkeys(file for file, _ in groupby(map(attrgetter("file"), stored)))),
        stacked_experts=stack is not None,
    )


@lru_cache(maxsize=1)
def _read_once(folder: Path, overrides: str, stamp: object) -> Checkpoint:
    return read_checkpoint(folder, json.loads(overrides))


def cached_checkpoint(folder: Path, overrides: Json | None = None) -> Checkpoint:
    """Reads a checkpoint once. An engine asks several times as it starts, and large headers take seconds."""
    return _read_once(folder, json.dumps(overrides or {}, default=str), folder_stamp(folder))


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Describe the checkpoint in a folder, or with a Hub id, without reading its weights.

    Raises `Qwen35Error` if it is no Qwen3.5 model, or if a file or tensor is missing or damaged.
    """
    return read_checkpoint(find_folder(path))
