"""What adapter_config.json says of the arithmetic. A key that we don't know may change it, and is refused."""

import math
from pathlib import Path
from typing import Annotated, Literal

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field

from ...findings import first_few, refusal
from ..files import Json, read_json
from ..patterns import first_match
from ..validation import DEFAULT_IF_EMPTY, DEFAULT_IF_NULL, Section, Validator

WITH_PEFT = "merge it with PEFT's merge_and_unload(), and save the result"
WITH_TRAINER = "merge it with the tool that trained it, and save the result in Transformers' layout"
GROUPED, INTERLEAVED = "grouped_by_expert", "rank_major"

# These only steer training, or choose modules, which the tensors' names show.
_WITHOUT_EFFECT = (
    "astra_config", "bias", "corda_config", "eva_config", "exclude_modules", "inference_mode",
    "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout", "lora_ga_config",
    "megatron_config", "megatron_core", "modules_to_save", "monteclora_config", "qalora_group_size",
    "revision", "runtime_config", "target_modules", "target_parameters", "task_type", "velora_config",
    "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio",  # ms-swift's
    "unsloth_training_method", "unsloth_version",
)  # fmt: skip
_OF_OTHER_ARITHMETIC = (
    "alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication",
    "lora_bias", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
_REFUSED = dict.fromkeys(_OF_OTHER_ARITHMETIC, WITH_PEFT) | {
    "nvfp4_merge_aware": "run `axolotl merge-lora`, which rounds the merged weights as training did"
}
# The other values of `init_lora_weights`, such as PiSSA, take a part of the base's weights away.
_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_MLX_PARAMETERS = ("rank", "scale", "dropout", "keys", "alpha")  # MLX itself ignores alpha
_UNTRANSPOSED_SINCE = Version("0.19.0.dev0")
_Number = Annotated[float, Field(allow_inf_nan=False, description="a number")]
_Switch = Annotated[bool, Field(default=False, description="true or false"), DEFAULT_IF_NULL]


class _ExpertLayout(BaseModel):
    lora_B_layout: str | None = None


class _UnslothRecord(_ExpertLayout):
    lora_A_layout: Literal["grouped_by_expert"] = "grouped_by_expert"
    parameters: dict[str, _ExpertLayout] = Field(default={})


class Settings(BaseModel):
    """The keys that a merge reads, under PEFT's and Unsloth's names."""

    peft_type: Annotated[Literal["LORA"], Field(default="LORA", description='"LORA"'), DEFAULT_IF_NULL]
    peft_version: Annotated[str, Field(default="0", description="a version"), DEFAULT_IF_NULL]
    base_model_name_or_path: str | None = Field(None, description="a folder or a Hub id")
    r: int | None = Field(None, description="a whole number")
    rank_pattern: Annotated[
        dict[str, int], Field(default={}, description="a map of names to whole numbers"), DEFAULT_IF_EMPTY
    ]
    lora_alpha: _Number = 8
    alpha_pattern: Annotated[
        dict[str, _Number], Field(default={}, description="a map of names to numbers"), DEFAULT_IF_EMPTY
    ]
    init_lora_weights: bool | str | None = Field(True, description="true, false or a method's name")
    use_rslora: _Switch
    use_dora: _Switch
    ensure_weight_tying: _Switch
    auto_mapping: Section
    lora_B_layout: str | None = Field(None, description=f"{GROUPED} or {INTERLEAVED}")
    unsloth_fused_expert_lora: Annotated[
        _UnslothRecord,
        Field(default_factory=_UnslothRecord, description=f"a record whose lora_A_layout is {GROUPED}"),
        DEFAULT_IF_EMPTY,
    ]

    def scaling(self, module: str, rank: int) -> float:
        """`module` is named as in the model that was trained."""
        if self.r is not None and rank != self.r and rank not in self.rank_pattern.values():
            message = f"{module} has rank {rank} and the adapter's r is {self.r}, so its scale is in doubt"
            fix = "use the adapter_config.json that was saved with these tensors"
            raise refusal("adapter-invalid", message, fix)
        key = first_match(self.alpha_pattern, module)
        alpha = self.lora_alpha if key is None else self.alpha_pattern[key]
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def transposes_experts(self) -> bool:
        try:
            return Version(self.peft_version) < _UNTRANSPOSED_SINCE
        except InvalidVersion:
            return False

    def groups_experts(self, parameter: str) -> bool:
        """Returns whether each expert's columns of `lora_B` lie together, where PEFT interleaves them."""
        record = self.unsloth_fused_expert_lora
        own = record.parameters.get(parameter)
        layout = (own and own.lora_B_layout) or record.lora_B_layout or self.lora_B_layout
        if not layout:  # Unsloth grouped them before it began to record the layout
            return bool(self.auto_mapping.get("unsloth_fixed"))
        if layout not in (GROUPED, INTERLEAVED):
            message = f"the experts' {parameter} has the lora_B_layout {layout!r:.80}, which we don't know"
            raise refusal("adapter-invalid", message, "merge it with Unsloth's save_pretrained_merged()")
        return layout == GROUPED


KNOWN_KEYS = frozenset((*Settings.model_fields, *_WITHOUT_EFFECT, *_REFUSED))


class _MlxParameters(BaseModel):
    rank: int = Field(gt=0, description="a positive whole number")
    scale: _Number


class _MlxSettings(BaseModel):
    """The file's other keys are the trainer's command line, which MLX doesn't read back either."""

    fine_tune_type: Literal["lora", "dora"] = Field("lora", description='"lora" or "dora"')
    lora_parameters: Json = Field(description="an object, as mlx-lm writes it")


def _refuse_unknown(keys: list[str], file: Path) -> None:
    if keys:
        names = first_few([f"{key:.80}" for key in keys], 8)
        message = f"the adapter sets {names}, which we don't know, and which may change what it computes"
        fix = f"{WITH_TRAINER}; or, if the setting only steers training, remove it from this file"
        raise refusal("adapter-invalid", message, fix, file)


def read_settings(file: Path) -> Settings:
    raw = read_json(file)
    settings = Validator("adapter-invalid", WITH_TRAINER, file).parse(Settings, raw)
    for key, fix in _REFUSED.items():
        if raw.get(key):
            raise refusal("adapter-invalid", f"we don't merge an adapter with {key}", fix, file)
    if (method := str(settings.init_lora_weights)).lower() not in _KEEP_THE_BASE:
        message = f"we don't merge an adapter with init_lora_weights {method:.80}, which may change the base"
        raise refusal("adapter-invalid", message, WITH_PEFT, file)
    _refuse_unknown([key for key, value in raw.items() if value and key not in KNOWN_KEYS], file)
    if not settings.lora_alpha and not settings.alpha_pattern:
        message = "lora_alpha is 0, as verl's model merger leaves it, so the adapter would change nothing"
        raise refusal("adapter-invalid", message, "set lora_alpha to the value that training used", file)
    return settings


def read_mlx_settings(file: Path) -> Settings:
    """Restates MLX's settings as PEFT's. MLX's scale isn't divided by the rank, and a tied head stays so."""
    validator = Validator("adapter-invalid", WITH_TRAINER, file)
    mlx = validator.parse(_MlxSettings, read_json(file))
    given = mlx.lora_parameters
    _refuse_unknown([f"lora_parameters.{k}" for k in given if given[k] and k not in _MLX_PARAMETERS], file)
    lora = validator.parse(_MlxParameters, given)
    restated = {"r": lora.rank, "lora_alpha": lora.scale * lora.rank, "ensure_weight_tying": True}
    return validator.parse(Settings, restated | {"use_dora": mlx.fine_tune_type == "dora"})
