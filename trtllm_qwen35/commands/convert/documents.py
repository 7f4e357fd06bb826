"""The output's files other than weights: those that are written anew, and those that are copied."""

import json
import os
from pathlib import Path

from ...checkpoint import metadata, tokenizer_files
from ...checkpoint.chat_template import TEMPLATE_FILE, read_template_file
from ...checkpoint.config import NOT_NULLABLE, has_mrope, saved_rope, text_section
from ...checkpoint.files import Json, read_optional_json
from .quantization import quantization_metadata
from .selection import Selection

GENERATION = "generation_config.json"
_REPLACED = ("dtype", "torch_dtype", "quantization_config", "compression_config", "architectures")
_ROPE = ("rope_theta", "partial_rotary_factor", "rope_scaling", "rope_parameters")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
_STALE = (
    "config.json",
    metadata.FILE,
    "quantize_config.json",
    "quant_config.json",
    "quant_cfg.json",
    "quantization_config.json",
    "adapter_config.json",
)
_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_TEMPLATES = "additional_chat_templates"


def as_bytes(content: Json) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def _without(section: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in section.items() if key not in keys}


def _text_config(selection: Selection, raw: Json, model_type: str) -> Json:
    config, saved = selection.checkpoint.config, text_section(raw)
    rope = _without(saved_rope(saved), ("type",))
    rope |= config.rope_parameters()
    if selection.loader.is_strict and rope["rope_type"] == "default" and not has_mrope(rope):
        del rope["rope_type"]  # early hosts take any type for a kind of scaling
    nulls = (key for key in NOT_NULLABLE if key in saved and saved[key] is None)
    text = _without(saved, (*_REPLACED, *_ROPE, "vision_config", *nulls)) | config.settings()
    text |= {key: raw[key] for key in _TOKEN_IDS if text.get(key) is None and raw.get(key) is not None}
    mtp_layers = selection.mtp.num_layers if selection.mtp else 0
    if mtp_layers or "mtp_num_hidden_layers" in text:
        text["mtp_num_hidden_layers"] = mtp_layers
    if config.full_attention_interval:
        text["full_attention_interval"] = config.full_attention_interval
    return text | {"model_type": f"{model_type}_text", "dtype": selection.dtype, "rope_parameters": rope}


def _config(selection: Selection, raw: Json) -> Json:
    config = selection.checkpoint.config
    family, model_type = ("Qwen3_5Moe", "qwen3_5_moe") if config.num_experts else ("Qwen3_5", "qwen3_5")
    text = _text_config(selection, raw, model_type)
    if not selection.nested:
        return text | {"architectures": [f"{family}ForCausalLM"]}
    # Native hosts take `language_model_only: false` for the mark of another model, Qwen-Image-Bench.
    moved_inside = text if text_section(raw) is raw else ()
    outer = _without(raw, (*_REPLACED, *_ROPE, "language_model_only", *moved_inside))
    vision = _without(raw["vision_config"], _REPLACED) | {"dtype": selection.dtype}
    return outer | {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": model_type,
        "dtype": selection.dtype,
        "tie_word_embeddings": config.tie_word_embeddings,
        "text_config": text,
        "vision_config": vision,
    }


def written_files(selection: Selection, raw_config: Json) -> dict[str, bytes]:
    """Returns the content of each file that is written anew, by name, with config.json last."""
    checkpoint = selection.checkpoint
    files = {}
    saved = read_optional_json(checkpoint.folder / tokenizer_files.CONFIG)
    portable = tokenizer_files.portable_config(saved)
    if not selection.nested:
        portable = tokenizer_files.as_its_file_says(checkpoint.folder, portable)
    if portable != saved:
        files[tokenizer_files.CONFIG] = portable
    ends = [] if checkpoint.headers_only else tokenizer_files.end_token_ids(checkpoint.folder)
    if stops := [*ends, *checkpoint.configured_stops]:
        # With this mark, Transformers may take the model config's one end token instead.
        generation = _without(read_optional_json(checkpoint.folder / GENERATION), ("_from_model_config",))
        files[GENERATION] = generation | {"eos_token_id": list(dict.fromkeys(stops))}
    inline, separate = quantization_metadata(selection, raw_config)
    if separate:
        files[metadata.FILE] = separate
    quantization = {"quantization_config": inline} if inline else {}
    files["config.json"] = _config(selection, raw_config) | quantization
    template = checkpoint.folder / TEMPLATE_FILE  # It is written anew to drop a byte-order mark.
    texts = {TEMPLATE_FILE: read_template_file(template).encode()} if template.is_file() else {}
    return texts | {name: as_bytes(content) for name, content in files.items()}


def other_files(selection: Selection) -> tuple[list[Path], list[str]]:
    """The files to copy, relative to the source, and the names of what is left behind."""
    folder = selection.checkpoint.folder
    shards = set(selection.checkpoint.shards)
    copied, left = [], []
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith(".") or name in _STALE or name.endswith(".index.json") or path in shards:
            continue
        if name == _TEMPLATES:
            copied += [file.relative_to(folder) for file in sorted(path.glob("*.jinja")) if file.is_file()]
        elif path.is_file() and not name.endswith(_WEIGHTS) and (selection.nested or name not in _PROCESSORS):
            copied.append(Path(name))
        else:
            left.append(name)
    return copied, left
