"""Says what a folder holds when that is no Qwen3.5 checkpoint, and what to do with it."""

import difflib
import re
import shlex
from pathlib import Path

from ..findings import refusal
from .config import ARCHITECTURES, MODEL_TYPES, declared_architecture, names_qwen3_5
from .files import Json, not_safetensors, read_json

ADAPTER_CONFIG = "adapter_config.json"
_OF_AN_ADAPTER = re.compile(r"(\d+_)?adapter|(vit|fused_expert_lora|value_head)\.")
_STOCK = "TensorRT-LLM serves it without this package: run trtllm-serve on it"
_RELATIVES = {
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "qwen3_next": "Qwen3-Next",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_vl_moe": "Qwen3-VL MoE",
}


def _other_model(raw: Json) -> tuple[str, str]:
    """Returns what kind of model this is, and the fix."""
    architecture, model_type = declared_architecture(raw), str(raw.get("model_type"))
    if "draft_vocab_size" in raw or "dflash_config" in raw or "Draft" in architecture:
        return "this is a draft model for speculative decoding", "pass the model that it drafts for"
    if model_type in _RELATIVES:
        return f"this is {_RELATIVES[model_type]}, which is another architecture than Qwen3.5", _STOCK
    if model_type in ("qwen4_exp", "qwen4_exp_text") or architecture.startswith("Qwen4Exp"):
        fix = "a late TensorRT-LLM, such as 1.3.0rc29, serves it without this package: run trtllm-serve on it"
        return "this is Qwen3.8-Flash-Next (Qwen4Exp), which is another architecture than Qwen3.5", fix
    named = f"config.json names {architecture or 'no architecture'} (model type {model_type})"
    meant = difflib.get_close_matches(architecture[:100], ARCHITECTURES, 1, 0.9)
    if meant and (model_type in MODEL_TYPES or "5" in architecture):
        return f"{named}; did you mean {meant[0]}?", f'set "architectures": ["{meant[0]}"]'
    return f"{named}, which is not a Qwen3.5 chat model", f"pass one of {', '.join(ARCHITECTURES)}"


def merge_command(adapter: Path, base: object) -> str:
    out = adapter.absolute().with_name(f"{adapter.absolute().name}-merged")
    return shlex.join(["trtllm-qwen35", "convert", str(adapter), str(out), "--base", str(base)[:1000]])


def is_adapter(folder: Path) -> bool:
    """Some trainers save the base model's config.json beside an adapter."""
    has_weights = any(not _OF_AN_ADAPTER.match(file.name) for file in folder.glob("*.safetensors"))
    return (folder / ADAPTER_CONFIG).is_file() and not (has_weights and (folder / "config.json").exists())


def named_base(adapter: Path) -> str:
    """Returns the model that the adapter says it was trained on, or nothing."""
    return str(read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or "")


def _refuse_adapter(folder: Path) -> None:
    if is_adapter(folder):
        base = named_base(folder) or "BASE"
        fix = f"merge it, and pass the result: {merge_command(folder, base)}"
        raise refusal("lora-adapter", "this is a LoRA adapter, not a whole model", fix, folder)


def _refuse_without_config(folder: Path) -> None:
    if inner := sorted(folder.glob("*/config.json")) or sorted(folder.glob("snapshots/*/config.json")):
        fix = f"pass {shlex.quote(str(inner[0].parent))}"
        raise refusal("checkpoint-not-found", "this folder has no config.json", fix, folder)


def read_qwen3_5_config(folder: Path) -> Json:
    file = folder / "config.json"
    if not any(folder.glob("*.safetensors")) and (gguf := next(folder.glob("*.gguf"), None)):
        raise not_safetensors(gguf)
    _refuse_adapter(folder)
    if not file.exists():
        _refuse_without_config(folder)
    raw = read_json(file)
    if not names_qwen3_5(raw):
        raise refusal("model-unsupported", *_other_model(raw), file)
    if isinstance(raw.get("quantization"), dict) and "bits" in raw["quantization"]:
        fix = "serve it with mlx-lm on a Mac, or pass the BF16 model or a ModelOpt export of it"
        message = "this is an MLX conversion, whose layout only MLX reads"
        raise refusal("model-unsupported", message, fix, file)
    return raw
