"""A PEFT LoRA adapter: what it adds to which weight, and which tensors it replaces."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field

from ..findings import Qwen35Error, first_few, refusal
from ..formats import FLOATS, TensorInfo
from .config import TextConfig
from .files import read_json
from .identify import ADAPTER_CONFIG
from .names import canonical
from .patterns import first_match
from .shards import tensors_in
from .validation import DEFAULT_IF_EMPTY, DEFAULT_IF_NULL, Validator

WEIGHTS = "adapter_model.safetensors"
_WITH_PEFT = "merge it with PEFT's merge_and_unload(), and save the result"
_FACTOR = re.compile(r"(.+?)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight)?")
_OTHER_ARITHMETIC = (
    "alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication",
    "lora_bias", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_UNTRANSPOSED_SINCE = Version("0.19.0.dev0")
_Number = Annotated[float, Field(allow_inf_nan=False, description="a number")]


class Settings(BaseModel):
    peft_type: Literal["LORA"] = Field("LORA", description='"LORA"')
    lora_alpha: _Number = 8
    alpha_pattern: Annotated[
        dict[str, _Number], Field(default={}, description="a map of names to numbers"), DEFAULT_IF_EMPTY
    ]
    use_rslora: Annotated[bool, Field(default=False, description="true or false"), DEFAULT_IF_NULL]
    ensure_weight_tying: Annotated[bool, Field(default=False, description="true or false"), DEFAULT_IF_NULL]
    peft_version: Annotated[str, Field(default="0", description="a version"), DEFAULT_IF_NULL]

    def scaling(self, module: str, rank: int) -> float:
        """`module` is named as in the model that was trained."""
        key = first_match(self.alpha_pattern, module)
        alpha = self.lora_alpha if key is None else self.alpha_pattern[key]
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Update(NamedTuple):
    """`scaling * b @ a` is added to the weight, or its transpose is."""

    a: TensorInfo
    b: TensorInfo
    scaling: float
    transposed: bool = False
    magnitude: TensorInfo | None = None
    """DoRA's length for each row."""
    expert: int = 0
    experts: int = 1
    """Stacked experts have one `a` and one `b` for all."""
    first_row: int = 0
    """Of the update, where that is for gate and up together."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.b.shape[0], self.a.shape[1]
        return (columns, rows) if self.transposed else (rows, columns)


@dataclass(frozen=True)
class Adapter:
    settings: Settings
    updates: dict[str, Update]
    """By the canonical name of a linear, or of the embedding."""
    replacements: dict[str, TensorInfo]
    """By canonical name: `modules_to_save`, and embeddings that were saved whole."""


def misfit(what: str, place: object) -> Qwen35Error:
    fix = "pass the model that it was trained on as --base"
    return refusal("adapter-invalid", f"the adapter does not fit the base model: {what}", fix, place)


def _settings(file: Path) -> Settings:
    raw = read_json(file)
    used = [key for key in _OTHER_ARITHMETIC if raw.get(key)]
    if str(raw.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        used.append(f"init_lora_weights {raw['init_lora_weights']}")
    if used:
        raise refusal(
            "adapter-invalid", f"we don't merge an adapter with {first_few(used)}", _WITH_PEFT, file
        )
    return Validator("adapter-invalid", _WITH_PEFT, file).parse(Settings, raw)


def _transposes_experts(settings: Settings) -> bool:
    try:
        return Version(settings.peft_version) < _UNTRANSPOSED_SINCE
    except InvalidVersion:
        return False


def _of_experts(
    stem: str, update: Update, settings: Settings, config: TextConfig
) -> Iterator[tuple[str, Update]]:
    """PEFT names these after the experts' module alone, so the shapes tell which parameter is meant."""
    count, width, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    parameters = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}
    likelier = _transposes_experts(settings)
    readings = [update._replace(transposed=transposed) for transposed in (likelier, not likelier)]
    found = next((reading for reading in readings if reading.shape in parameters), None)
    if found is None or not count or update.a.shape[0] % count:
        raise misfit(f"{update.a} and {update.b} are for other experts", update.a.file)
    parameter = parameters[found.shape]
    found = found._replace(scaling=settings.scaling(f"{stem}.{parameter}", update.a.shape[0] // count))
    parts = {"gate_proj": 0, "up_proj": width} if parameter == "gate_up_proj" else {parameter: 0}
    for expert in range(count):
        for part, row in parts.items():
            yield f"{stem}.{expert}.{part}", found._replace(expert=expert, experts=count, first_row=row)


def _updates(
    module: str, factors: dict[str, TensorInfo], settings: Settings, config: TextConfig
) -> Iterator[tuple[str, Update]]:
    embedding = "lora_embedding_A" in factors
    a, b = (factors.get(f"lora_{'embedding_' if embedding else ''}{side}") for side in "AB")
    magnitude, file = factors.get("lora_magnitude_vector"), next(iter(factors.values())).file
    if a is None or b is None:
        raise refusal("adapter-invalid", f"{module} lacks lora_A or lora_B", "save the adapter again", file)
    if len(a.shape) != 2 or len(b.shape) != 2 or (embedding and magnitude):
        raise refusal("adapter-invalid", f"we don't merge this kind of update to {module}", _WITH_PEFT, file)
    if not a.shape[0] or a.shape[0] != b.shape[1] or (magnitude and magnitude.shape != b.shape[:1]):
        raise refusal("adapter-invalid", f"{a} and {b} don't belong together", "save the adapter again", file)
    update = Update(a, b, settings.scaling(module, a.shape[0]), embedding, magnitude)
    stem = module.replace(".base_layer", "")
    if stem.endswith(".experts"):
        yield from _of_experts(stem, update, settings, config)
    else:
        yield module, update


def read_adapter(folder: Path, config: TextConfig) -> Adapter:
    if not (folder / ADAPTER_CONFIG).is_file():
        fix = "pass the folder that PEFT saved, or leave out --base"
        raise refusal("adapter-invalid", f"with --base, CKPT must hold {ADAPTER_CONFIG}", fix, folder)
    settings = _settings(folder / ADAPTER_CONFIG)
    if not (folder / WEIGHTS).is_file():
        fix = "download it; save a .bin file as safetensors, since pickles are never opened"
        raise refusal("adapter-invalid", f"the adapter has no {WEIGHTS}", fix, folder)
    modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    replacements = {}
    for tensor in tensors_in(folder / WEIGHTS):
        name = tensor.name.removeprefix("base_model.model.")
        if tensor.dtype not in FLOATS:
            raise refusal("adapter-invalid", f"{tensor} is not floating-point", _WITH_PEFT, tensor.file)
        if match := _FACTOR.fullmatch(name):
            modules[match[1]][match[2]] = tensor
        else:
            name = canonical(re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name))
            replacements[name] = tensor._replace(name=name)
    updates = {
        canonical(name): update
        for module, factors in modules.items()
        for name, update in _updates(module, factors, settings, config)
    }
    if not updates and not replacements:
        raise refusal("adapter-invalid", "the adapter has no tensors", "save it again", folder / WEIGHTS)
    return Adapter(settings, updates, replacements)
