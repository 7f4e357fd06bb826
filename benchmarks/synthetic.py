"""Checkpoints with the shapes and formats of NVIDIA's Qwen3.6 exports, and random values."""

import functools
import itertools
import json
import shutil
from pathlib import Path
from string import ascii_lowercase

import torch
from safetensors.torch import save_file

from trtllm_qwen35.checkpoint import layout
from trtllm_qwen35.checkpoint.config import FULL_ATTENTION, parse_config
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

_COMMON = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MODELS = {
    "2B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "9B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
    "27B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "35B-A3B": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    },
}
_UNQUANTIZED = ("in_proj_a", "in_proj_b", "mlp.gate", "shared_expert_gate")
FP8 = torch.float8_e4m3fn


def _plain(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.02)


@functools.cache  # drawing every layer's values would take most of the time
def _fp8(rows: int, columns: int) -> dict[str, torch.Tensor]:
    weight = torch.empty(rows, columns).normal_(0, 100).clamp_(-448, 448).to(FP8)
    return {"weight": weight, "weight_scale": torch.tensor(2e-4), "input_scale": torch.tensor(0.05)}


def _nvfp4(rows: int, columns: int) -> dict[str, torch.Tensor]:
    words = torch.empty(rows, columns // 16, dtype=torch.int64).random_(-(1 << 63), None)
    scales = torch.randint(0x68, 0x74, (rows, columns // 16), dtype=torch.uint8).view(FP8)  # 64 to 176
    return {"weight": words.view(torch.uint8), "weight_scale": scales, "weight_scale_2": torch.tensor(4e-5)}


def _int4(rows: int, columns: int) -> dict[str, torch.Tensor]:
    """compressed-tensors' W4A16."""
    words = torch.empty(rows, columns // 16, dtype=torch.int64).random_(-(1 << 63), None)
    scales = torch.empty(rows, columns // 128, dtype=torch.bfloat16).uniform_(0.003, 0.006)
    return {"weight_packed": words.view(torch.int32), "weight_scale": scales}


@functools.cache
def _bf16(rows: int, columns: int) -> dict[str, torch.Tensor]:
    return {"weight": _plain(rows, columns)}


_ENCODERS = {"FP8": _fp8, "W4A16_NVFP4": _nvfp4, "INT4": _int4, "": _bf16}
# The format of attention, and of the rest.
RECIPES = {
    "mixed": ("FP8", "W4A16_NVFP4"),
    "nvfp4": ("W4A16_NVFP4", "W4A16_NVFP4"),
    "int4": ("INT4", "INT4"),
    "bf16": ("", ""),
}


def _layer_linears(config, kind):
    yield from layout.layer_linears(config, kind)
    for expert in range(config.num_experts):
        for part, rows, columns in layout.mlp_shapes(config, config.moe_intermediate_size):
            yield f"mlp.experts.{expert}.{part}", rows, columns


def _shard(linears, recipe, labels):
    tensors = {}
    for name, rows, columns in linears:
        label = "" if name.endswith(_UNQUANTIZED) else RECIPES[recipe][0 if "attn" in name else 1]
        if label:
            module = name.split(".experts.")[0] + ".experts" if ".experts." in name else name
            labels[module] = {"quant_algo": label} | ({"group_size": 16} if "NVFP4" in label else {})
        values = _ENCODERS[label](rows, columns)
        tensors |= {f"{name}.{leaf}": tensor.clone() for leaf, tensor in values.items()}
    return tensors


def _shards(config, recipe, labels):
    plain = {name: _plain(*shape) for name, shape in layout.plain_tensors(config)}
    head = [] if config.tie_word_embeddings else [(layout.LM_HEAD, config.vocab_size, config.hidden_size)]
    yield plain | _shard(head, recipe, labels)
    for index, kind in enumerate(config.layer_types):
        linears = ((f"model.layers.{index}.{name}", *shape) for name, *shape in _layer_linears(config, kind))
        yield _shard(linears, recipe, labels)


def write_model(model: str, folder: Path, recipe: str = "mixed", **changes: int) -> Path:
    """By default attention is FP8, and the MLPs, experts and head are weight-only NVFP4. No tokenizer."""
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    raw = _COMMON | MODELS[model] | changes
    (folder / "config.json").write_text(json.dumps(raw))
    config, labels, weight_map = parse_config(raw, folder), {}, {}
    for number, tensors in enumerate(_shards(config, recipe, labels), 1):
        file = f"model-{number:05}-of-{config.num_hidden_layers + 1:05}.safetensors"
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if recipe in ("mixed", "nvfp4"):
        quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": labels}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    return folder


def write_with_mtp(model: str, folder: Path, **changes: int) -> Path:
    """The MTP head is in BF16, as in NVIDIA's exports."""
    write_model(model, folder, mtp_num_hidden_layers=1, **changes)
    config = parse_config(json.loads((folder / "config.json").read_text()), folder)
    shapes = dict(layout.mtp_plain_tensors(config)) | {
        "mtp.fc.weight": (config.hidden_size, 2 * config.hidden_size)
    }
    shapes |= {f"mtp.layers.0.{name}.weight": size for name, *size in _layer_linears(config, FULL_ATTENTION)}
    save_file({name: _plain(*shape) for name, shape in shapes.items()}, folder / "mtp.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(shapes, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder: Path) -> None:
    """The example model's, grown to the size of Qwen's."""
    tokenizer = json.loads((EXAMPLE_MODEL / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = (
        "".join(word) for count in (2, 3, 4) for word in itertools.product(ascii_lowercase, repeat=count)
    )
    for word in words:
        if word not in vocabulary and len(vocabulary) < 248_000:
            vocabulary[word] = len(vocabulary)
            merges.append([word[:-1], word[-1]])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(EXAMPLE_MODEL / name, folder / name)
