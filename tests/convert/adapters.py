"""Adapters written tensor by tensor, and the command that merges them."""

import json

import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from tests.fixtures import edited, made
from trtllm_qwen35.cli import main

TEXT = "model.language_model"
RANK, SCALE = 2, 3.0
PEFT = {"peft_type": "LORA", "peft_version": "0.19.1", "r": RANK, "lora_alpha": RANK * SCALE}
MLX = {
    "fine_tune_type": "lora",
    "iters": 600,
    "lora_parameters": {"rank": RANK, "scale": SCALE, "dropout": 0.1},
}


def in_float32(name, folder, **changes):
    def widen(tensors):
        tensors.update({key: tensor.float() for key, tensor in tensors.items()})
        if changes.get("tie_word_embeddings"):
            del tensors["lm_head.weight"]
            tensors["model.language_model.embed_tokens.weight"] /= 10

    return edited(made(name), folder, lambda c: (c.update(changes), c["text_config"].update(changes)), widen)


def noise(*shape):
    return torch.randn(shape) / 16


def pair(module, a, b):
    return {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}


def save(tensors, file):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file)


def saved(folder, tensors, settings=PEFT):
    folder.mkdir()
    is_mlx = "fine_tune_type" in settings
    save(tensors, folder / ("adapters.safetensors" if is_mlx else "adapter_model.safetensors"))
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def merge(adapter, out, base, *flags):
    return run("convert", adapter, out, "--base", base, *flags)
