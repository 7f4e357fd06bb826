import pytest
import torch

from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error, load_model
from trtllm_qwen35.weights import codecs, dequantize_nvfp4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "columns", "group"), [(3, 32, 16), (70, 96, 32), (1100, 1024, 16)])
def test_nvfp4_equals_modelopts_decoder(rows, columns, group, dtype):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    generator = torch.Generator().manual_seed(rows)
    packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, generator=generator)
    scale = torch.randint(127, (rows, columns // group), dtype=torch.uint8, generator=generator)
    scale, scale_2 = scale.view(torch.float8_e4m3fn), torch.tensor(3.7e-3)
    oracle = NVFP4QTensor(torch.Size((rows, columns)), dtype, packed).dequantize(
        scale=scale, double_scale=scale_2, block_sizes={-1: group}
    )
    assert torch.equal(dequantize_nvfp4(packed, scale, scale_2, dtype), oracle)
    assert torch.equal(dequantize_nvfp4(packed[None, ::2], scale[None, ::2], 3.7e-3, dtype)[0], oracle[::2])


def test_nvfp4_look_up_for_other_devices_gives_the_same_values(monkeypatch):
    packed = torch.randint(256, (300, 1024), dtype=torch.uint8)
    scale = torch.randint(127, (300, 128), dtype=torch.uint8).view(torch.float8_e4m3fn)
    on_cpu = dequantize_nvfp4(packed, scale, 0.01)
    monkeypatch.setattr(codecs.nvfp4, "_look_up_on_cpu", codecs.nvfp4._look_up)
    assert torch.equal(dequantize_nvfp4(packed, scale, 0.01), on_cpu)


def test_nvfp4_says_what_is_wrong_with_its_arguments():
    packed, scale = torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 2).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        dequantize_nvfp4(packed, scale.float(), 1.0)
    with pytest.raises(ValueError, match=r"\[3, 2\]"):
        dequantize_nvfp4(packed, scale[:3], 1.0)
    with pytest.raises(ValueError, match="one number"):
        dequantize_nvfp4(packed, scale, torch.ones(2))


@pytest.mark.parametrize("value", [float("nan"), -1.0])
@pytest.mark.parametrize(
    "leaf", ["mlp.up_proj.weight_scale", "mlp.up_proj.weight_scale_2", "out_proj.weight_scale"]
)
def test_a_scale_that_would_give_nonsense_is_refused(tmp_path, leaf, value):
    def spoil(tensors):
        name = next(name for name in tensors if name.endswith(leaf))
        tensors[name] = torch.full(tensors[name].shape, value).to(tensors[name].dtype)

    with pytest.raises(Qwen35Error, match=f"scale-invalid.*{leaf}"):
        load_model(edited(made("dense-vlm-mixed"), tmp_path, tensors=spoil))
