"""Humming without a GPU. Its own Python runs: schemas, padding, batch ranges, and what the tensors mean.

Replaced are the re-ordering of weights for the kernel, which is skipped, and the kernel, which decodes
the weights with Humming's schema and multiplies in plain torch. Unlike Humming, the stand-in also takes
float32, so that a model can be held to its oracle at 1e-4.
"""

import contextlib
import functools
import json
from unittest import mock

import torch
from torch.nn import functional

from . import device

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device="cpu")
_configs = {}
compiled = set()
"""The layer configs that have been launched, as Humming's first launch compiles them."""


def _unpack(words, bits, dtype):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2).to(dtype)


def _floats(codes, exponent_bits, mantissa_bits, _signed):
    if (exponent_bits, mantissa_bits) == (2, 1):
        return _E2M1[codes]
    assert (exponent_bits, mantissa_bits) == (4, 3)
    return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()


def _schema(config):
    from humming.schema import HummingWeightSchema

    fields = ("b_dtype", "bs_dtype", "weight_scale_group_size", "weight_scale_type", "weight_scale_2_type")
    return HummingWeightSchema(**{name: getattr(config, name) for name in (*fields, "has_zero_point")})


def _prepare_config(current_sm, original, *, torch_dtype, **settings):
    device.describe(current_sm())
    config = original(torch_dtype=torch.float16 if torch_dtype is torch.float32 else torch_dtype, **settings)
    _configs[config.to_str()] = config
    return config


def _heuristics(original, config, **settings):
    device.describe(config.sm_version)
    return original(config, **settings)


def _check_and_pad(original, config, tensors):
    scale = tensors["weight_scale"]
    if scale.dtype is not torch.float32 or config.is_tensor_weight_scale:
        return original(config, tensors)
    padded = original(config, tensors | {"weight_scale": scale.to(config.param_dtype)})
    exact = padded["weight_scale"].float()
    exact[..., : scale.shape[-2], : scale.shape[-1]] = scale
    return padded | {"weight_scale": exact}


def _transform(config, tensors, already_padded, allow_inplace):
    assert already_padded and all(tensor.is_contiguous() for tensor in tensors.values())
    transformed = {name: tensor.clone() for name, tensor in tensors.items()}
    if allow_inplace:  # whoever allows that must not need them again
        for tensor in tensors.values():
            tensor.view(torch.uint8).fill_(0xFF)
    return transformed


def _decoded(config, tensors):
    """Humming stores the codes with less padding than the scales."""
    schema = _schema(config)
    expected = schema.get_tensors_attrs(
        config.shape_n, config.shape_k, config.param_dtype, config.num_experts
    )
    assert tensors.keys() == expected.keys(), f"Humming's schema has {list(expected)}, not {list(tensors)}"
    rows, words = expected["weight"]["shape"][-2:]
    weight = tensors["weight"]
    tensors = tensors | {
        "weight": functional.pad(weight, (0, words - weight.shape[-1], 0, rows - weight.shape[-2]))
    }
    for name, tensor in tensors.items():
        assert tensor.numel() == torch.Size(expected[name]["shape"]).numel(), name
    decoded = schema.dequant_tensors(tensors)
    return decoded[..., : config.shape_n - config.pad_shape_n, : config.shape_k - config.pad_shape_k]


def gemm(*, layer_config, compute_config, inputs, locks, expert_layout, valid_shape_m, **tensors):
    config = _configs[layer_config]
    assert inputs.dtype in (config.param_dtype, torch.float32) and inputs.is_contiguous()
    assert locks.dtype is torch.int32 and len(locks) and not locks.any()
    assert config.sm_version >= 80 or inputs.dtype is not torch.bfloat16, "Turing has no BF16"
    compiled.add(layer_config)
    with device.without_cuda():
        weight = _decoded(config, tensors)
    if json.loads(compute_config)["gemm_type"] == "dense":
        return (inputs.float() @ weight.T).to(inputs.dtype)
    assert expert_layout.shape == (config.num_experts + 1,)
    outputs = inputs.new_full((len(inputs), weight.shape[1]), torch.nan)  # rows of no expert stay unwritten
    for expert, (start, stop) in enumerate(expert_layout.unfold(0, 2, 1).tolist()):
        outputs[start:stop] = inputs[start:stop].float() @ weight[expert].T
    return outputs


@contextlib.contextmanager
def humming_on_the_cpu(current_sm):
    """`current_sm()` gives the compute capability."""
    import humming.config.config
    import humming.jit.runtime
    import humming.ops
    import humming.transform
    import humming.tune

    def around(module, name, wrapper):
        return module, name, device.without_cuda()(functools.partial(wrapper, getattr(module, name)))

    changes = (
        around(humming.transform, "prepare_layer_config", functools.partial(_prepare_config, current_sm)),
        around(humming.transform, "check_and_pad_tensors", _check_and_pad),
        around(humming.tune, "get_heuristics_config", _heuristics),
        (humming.transform, "transform_humming_tensors", _transform),
        (humming.jit.runtime.KernelRuntime, "_get_compiler", staticmethod(lambda: None)),
        (humming.config.config, "_cuda_compiler_version", lambda _: (13, 0)),
        (humming.ops, "humming_gemm", gemm),
        (humming.ops, "unpack_weight", _unpack),
        (humming.ops, "dequant_weight", _floats),
    )
    with contextlib.ExitStack() as stack:
        for module, name, value in changes:
            stack.enter_context(mock.patch.object(module, name, value))
        yield
