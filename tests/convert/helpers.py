import json
import os
from unittest import mock

import torch

from tests.fixtures import expected, relative_error
from trtllm_qwen35 import load_model
from trtllm_qwen35.commands.convert import convert_checkpoint
from trtllm_qwen35.commands.convert.request import ConvertRequest
from trtllm_qwen35.hosts.gpus import parse_gpu
from trtllm_qwen35.hosts.releases import Release


def convert(source, out, dtype=None, text_only=False, trtllm=None, gpu=None):
    request = ConvertRequest(dtype, text_only, trtllm and Release.parse(trtllm), gpu and parse_gpu(gpu))
    convert_checkpoint(source, out, request)
    return out


def logits_of(folder, ids):
    """Forced, since the oracle also describes what a damaged AWQ export computes."""
    with torch.no_grad(), mock.patch.dict(os.environ, TRTLLM_QWEN35_FORCE="1"):
        return load_model(folder, dtype=torch.float32)(ids, use_cache=False).logits


def largest_error(folder, oracle):
    ids, logits = expected(oracle)
    return (logits_of(folder, ids) - logits).abs().max().item()


def assert_rounded_to_bf16(actual, logits, moe):
    """BF16 keeps 8 bits of each weight. The median leaves out a token whose experts that changed."""
    assert ((actual - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 0.005
    assert moe or relative_error(actual, logits) < 0.005


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def rename(old, new):
    """A `tensors` callback for `edited`."""

    def edit(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new, 1)] = tensors.pop(name)

    return edit


def drop(part):
    def edit(tensors):
        for name in [name for name in tensors if part in name]:
            del tensors[name]

    return edit
