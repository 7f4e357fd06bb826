"""Seeded property tests of names, re-packing, the codecs and planning."""

import dataclasses
import random

import pytest
import torch

from tests.fixtures import NAMES, made
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.names import canonical
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.formats import PLAIN
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.target import Switches, Target
from trtllm_qwen35.weights import dequantize_nvfp4, repack

pytestmark = pytest.mark.parametrize("seed", range(20))


def test_any_run_of_wrappers_gives_one_name(seed):
    rng = random.Random(seed)
    for name in ("model.layers.3.mlp.gate", "model.norm.weight", "lm_head", "visual.blocks.0", "mtp.norm"):
        prefix = "".join(
            rng.choices(["model.", "language_model.", "_orig_mod.", "module."], k=rng.randrange(6))
        )
        assert canonical(prefix + name.removeprefix("model.")) == canonical(name) == name


def test_transformers_qwen3_next_unpacks_what_we_pack(seed):
    from transformers import Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    rng = random.Random(seed)
    heads = rng.randint(1, 4)
    sizes = {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads * rng.randint(1, 4),
        "linear_key_head_dim": rng.randint(1, 9),
        "linear_value_head_dim": rng.randint(1, 9),
    }
    config = dataclasses.replace(open_checkpoint(made("dense-vlm-bf16")).config, **sizes)
    lengths = (config.conv_dim, config.value_dim, *[config.linear_num_value_heads] * 2)
    qkv, z, b, a = torch.arange(float(sum(lengths))).split(lengths)
    packed = (repack.pack_qkvz(config, qkv, z), repack.pack_ba(config, b, a))
    layer = Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=8, dtype=torch.float32, **sizes), 0)
    unpacked = layer.fix_query_key_value_ordering(*(rows[None, None] for rows in packed))
    assert torch.equal(torch.cat([part.flatten() for part in unpacked]), torch.cat([qkv, z, b, a]))


def test_nvfp4_decodes_what_modelopt_encodes(seed):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    group = rng.choice([16, 32])
    weight = torch.randn(
        rng.randint(1, 200), group * rng.randint(1, 9), generator=generator
    ) * 10 ** rng.uniform(-6, 3)
    packed, scale, scale_2 = NVFP4QTensor.quantize(weight, group)
    theirs = packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: group})
    assert torch.equal(dequantize_nvfp4(packed._quantized_data, scale, scale_2, torch.float32), theirs)


def test_a_plan_places_each_linear_once_and_explains_each_change(seed):
    rng = random.Random(seed)
    checkpoint = open_checkpoint(made(rng.choice(NAMES)))
    gpu = Gpu("a GPU", rng.choice([80, 89, 90, 100, 120]), 32 << 30)
    target = Target(
        rng.choice([Backend.PYTORCH, Backend.AUTODEPLOY]),
        gpu,
        Options(tp_size=rng.choice([1, 2])),
        Switches(),
    )
    plan = make_plan(checkpoint, target)
    placed = [part.name for module in plan.modules for part in module.parts]
    assert sorted(placed) == sorted(linear.name for linear in checkpoint.all_linears())
    for module in plan.modules:
        changed = any(part.format is not module.runs_as for part in module.parts)
        assert changed == bool(module.why_dequantized) and (not changed or module.runs_as is PLAIN)
    assert make_plan(checkpoint, target).modules == plan.modules
    packed = make_plan(checkpoint, dataclasses.replace(target, switches=Switches(w4a4=True)))
    assert packed.memory.weights <= plan.memory.weights
