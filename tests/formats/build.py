"""`python -m tests.formats.build FOLDER NAME...`: each library packs, and unpacks for the oracle."""

import importlib
import json
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, dequantize
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn

from tests.fixtures.catalog import Spec
from tests.fixtures.files import read_tensors, write_json, write_tensors
from tests.fixtures.oracle import save_expectations
from tests.fixtures.source import save_source, save_tokenizer, split_experts

GROUP = 128
PROJECTIONS = r".*\.(q_proj|k_proj|v_proj|o_proj|in_proj_qkv|in_proj_z|out_proj|gate_proj|up_proj|down_proj)$"
ATTENTION, MLP = r"re:.*_attn\.(._proj|in_proj_qkv|in_proj_z|out_proj)$", r"re:.*mlp\.(gate|up|down)_proj$"
PRESETS = {
    "ct_nvfp4": {"NVFP4": ["Linear"]},
    "ct_nvfp4a16": {"NVFP4A16": ["Linear"]},
    "ct_fp8": {"FP8": ["Linear"]},
    "ct_fp8_dynamic": {"FP8_DYNAMIC": ["Linear"]},
    "ct_fp8_block": {"FP8_BLOCK": ["Linear"]},
    "ct_int4": {"W4A16": ["Linear"]},
    "ct_int4_asym": {"W4A16_ASYM": ["Linear"]},
    "ct_w8a8": {"W8A8": ["Linear"]},
    "ct_int_mixed": {"W8A16": [ATTENTION, "re:.*lm_head"], "W4A16": [MLP]},
    "ct_mixed": {"FP8_DYNAMIC": [ATTENTION, "re:.*lm_head"], "NVFP4": [MLP]},  # as Unsloth's
}


def part_of(module):
    """Imports one file of a library whose package would import all that it can quantize."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        if (name := ".".join(parts[:depth])) not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            libraries = Path(sys.modules["compressed_tensors"].__file__).parents[1]
            sys.modules[name].__path__ = [str(libraries.joinpath(*parts[:depth]))]
    return importlib.import_module(module)


def as_linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight.clone()
    return linear


def tree_of(weights):
    """The linears under their names, experts included, as llm-compressor presents a model."""
    root = nn.Module()
    for name, weight in weights.items():
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.add_module(leaf, as_linear(weight))
    return root


def calibrate(module):
    """Min-max, with each module's own global scale, so that fused siblings differ."""
    scheme, weight = module.quantization_scheme, module.weight.data
    args, overall = scheme.weights, None
    if hasattr(module, "weight_global_scale"):
        overall = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(overall)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.data.copy_(generate_gparam(torch.tensor(-12.0), torch.tensor(12.0)))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(12 / 448)
    shape = module.weight_scale.shape
    rows, columns = shape if len(shape) == 2 else (1, 1)
    tiles = weight.reshape(rows, len(weight) // rows, columns, -1)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, overall)
    module.weight_scale.data = scale.reshape(shape).to(module.weight_scale.dtype)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero.reshape(shape).to(module.weight_zero_point.dtype)


def decompressed(module):
    """The library's own steps, in float32 where its `decompress` would round to BF16."""
    state, args = module.state_dict(), module.quantization_scheme.weights
    values, zero = state.get("weight_packed", state.get("weight")), None
    if values.dtype == torch.uint8:
        values = unpack_fp4_from_uint8(values, len(values), 2 * values.shape[1], dtype=torch.float32)
    elif values.dtype == torch.int32:
        values = unpack_from_int32(values, args.num_bits, state["weight_shape"])
        if not args.symmetric:
            zero = unpack_from_int32(state["weight_zero_point"], 4, state["weight_scale"].shape, packed_dim=0)
    scale, overall = state["weight_scale"].float(), state.get("weight_global_scale")
    return dequantize(values, scale, zero, args, dtype=torch.float32, global_scale=overall)


def compressed_tensors(weights, presets, folder):
    model = tree_of(weights)
    head = any("re:.*lm_head" in targets for targets in presets.values())
    ignore = [name for name in weights if not (is_projection(name) or (head and name == "lm_head"))]
    groups = {f"group_{i}": preset_name_to_scheme(*preset) for i, preset in enumerate(presets.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    modules = {name: model.get_submodule(name) for name in weights if name not in ignore}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    return {name: (dict(module.state_dict()), decompressed(module)) for name, module in modules.items()}


def qwen_fp8(weight):
    """The published layout. Transformers' own loader of it is held to this oracle in `stock.py`."""
    tiles = weight.float().unflatten(0, (-1, GROUP)).unflatten(2, (-1, GROUP))
    scale = (tiles.abs().amax((1, 3), keepdim=True) / 448).bfloat16()
    values = (tiles / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = {"weight": values.reshape(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}
    return stored, (values.float() * scale).reshape(weight.shape)


def integer_grid(weight, groups, symmetric, bits=4):
    """Scales and zero points `[rows, groups]` from GPTQ's quantizer, and the weight on that grid."""
    quantizer = part_of("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=symmetric)
    rounded, found = weight.float().clone(), []
    for group in range(weight.shape[1] // GROUP):
        quantizer.find_params(rounded[:, groups == group], weight=True)
        quantizer.scale = quantizer.scale.half().float()
        rounded[:, groups == group] = quantizer.quantize(rounded[:, groups == group])
        found.append((quantizer.scale, quantizer.zero))
    return *(torch.cat(column, dim=1) for column in zip(*found, strict=True)), rounded


def awq(weight):
    gemm = part_of("awq.modules.linear.gemm")
    scales, zeros, rounded = integer_grid(weight, torch.arange(weight.shape[1]) // GROUP, symmetric=False)
    module = gemm.WQLinear_GEMM.from_linear(as_linear(rounded), 4, GROUP, scales=scales.T, zeros=zeros.T)
    decoded = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP).T
    return dict(module.state_dict()), decoded


def gptq(weight, act_order=False):
    rows, columns = weight.shape
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(rows))
    groups = ((order if act_order else torch.arange(columns)) // GROUP).int()
    scales, zeros, rounded = integer_grid(weight, groups, symmetric=not act_order)
    module = part_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, GROUP, columns, rows, False)
    module.pack(as_linear(rounded), scales, zeros, groups)
    return module.state_dict() | {"scales": module.scales.half()}, module(torch.eye(columns)).T


def auto_round(weight, bits, symmetric):
    """It packs a symmetric export as GPTQ does, and any other with its zero points as they are."""
    part_of("auto_round.utils.bit_packing")
    sys.modules["auto_round.utils"].get_packing_device = lambda device: "cpu"
    layer = part_of(f"auto_round_extension.torch.qlinear_torch{'_zp' if symmetric else ''}").QuantLinear
    rows, columns = weight.shape
    scales, zeros, rounded = integer_grid(weight, torch.arange(columns) // GROUP, symmetric, bits)
    module = layer(bits, GROUP, columns, rows, False)
    module.device = "cpu"
    module.pack(as_linear(rounded), scales, zeros)
    stored = dict(module.state_dict())
    module.scales = module.scales.float()
    return stored, module(torch.eye(columns)).T


def mixed_auto_round(weights, folder, symmetric):
    """8 bits for attention, and 4 for the rest."""
    bits = {name: 16 if not is_projection(name) else 8 if "attn" in name else 4 for name in weights}
    section = {
        "quant_method": "auto-round",
        "bits": 4,
        "group_size": GROUP,
        "data_type": "int",
        "sym": symmetric,
    }
    section["packing_format"] = "auto_round:auto_gptq" if symmetric else "auto_round"
    section["extra_config"] = {name: {"bits": count} for name, count in bits.items() if count != 4}
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": section})
    return {name: auto_round(weights[name], count, symmetric) for name, count in bits.items() if count < 16}


def is_projection(name):
    return bool(re.match(PROJECTIONS, name))


def quantize(kind, weights, folder):
    """By module: its stored tensors, and the weight that they stand for."""
    if kind in PRESETS:
        return compressed_tensors(weights, PRESETS[kind], folder)
    if kind.startswith("auto_round"):
        return mixed_auto_round(weights, folder, symmetric=kind == "auto_round")
    skipped = [name for name in weights if not is_projection(name)]
    four_bits = {"bits": 4, "group_size": GROUP}
    if kind == "qwen_fp8":
        pack = qwen_fp8
        section = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
        section["modules_to_not_convert"] = skipped
    elif kind == "awq":
        pack, section = awq, {"quant_method": "awq", "version": "gemm", "zero_point": True, **four_bits}
        section["modules_to_not_convert"] = [
            "visual",
            "in_proj_a",
            "in_proj_b",
            "mlp.gate",
            "shared_expert_gate",
        ]
    else:
        shuffled = kind == "gptq_act_order"
        pack = lambda weight: gptq(weight, shuffled)  # noqa: E731
        section = {"quant_method": "gptq", "desc_act": shuffled, "sym": not shuffled, **four_bits}
        section["dynamic"] = {"-:.*in_proj_[ab]": {}, "-:.*gate$": {}, "-:.*visual.*": {}}
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": section})
    return {name: pack(weight) for name, weight in weights.items() if name not in skipped}


def build(folder, name):
    mlp, layout, kind = name.split("-")
    spec = Spec(moe=mlp == "moe", vlm=layout == "vlm", format="fp8-block")  # the geometry with 128-wide heads
    save_source(folder, spec)
    save_tokenizer(folder)
    source = split_experts({name: tensor.clone() for name, tensor in read_tensors(folder).items()})
    weights = {n.removesuffix(".weight"): t for n, t in source.items() if t.dim() == 2 and "embed" not in n}
    stored, decoded = dict(source), dict(source)
    for module, (tensors, weight) in quantize(kind, weights, folder).items():
        original = stored.pop(f"{module}.weight").float()
        assert (weight - original).norm() < 0.2 * original.norm(), f"{name} does not store {module}"
        stored |= {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}
        decoded[f"{module}.weight"] = weight
    with tempfile.TemporaryDirectory() as scratch:
        write_tensors(Path(scratch), decoded)
        save_tokenizer(scratch)
        save_expectations(Path(scratch), spec)
        shutil.copytree(Path(scratch) / "oracle", folder / "oracle")
    write_tensors(folder, stored)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        for wanted in sys.argv[2:]:
            build(Path(sys.argv[1]) / wanted, wanted)
