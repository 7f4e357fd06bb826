"""A new format takes its module and its codec. INT16 by rows, which the product lacks, stands for one."""

import json
import subprocess
import sys

import torch

from tests.fixtures import REPOSITORY, edited, made, relative_error
from trtllm_qwen35 import check, formats, load_model
from trtllm_qwen35.commands.convert import convert_checkpoint
from trtllm_qwen35.commands.convert.request import ConvertRequest
from trtllm_qwen35.formats.linear import MODELOPT_ROLES, in_modelopt_names
from trtllm_qwen35.weights.codecs import CODECS
from trtllm_qwen35.weights.codecs.codec import Float32Codec
from trtllm_qwen35.weights.reader import DTYPES


class Int16(formats.Format):
    name, bits, number_type, labels = "INT16", 16, "int", ("W16A16",)
    weights, roles = (("weight", "I16"),), MODELOPT_ROLES

    def recognise(self, name, rows, columns, leaves):
        fits = leaves["weight"].shape == (rows, columns) and leaves["weight_scale"].shape == (rows, 1)
        return in_modelopt_names(self, name, rows, columns, leaves) if fits else None


class Int16Codec(Float32Codec):
    def read(self, linear, reader):
        return {"weight": reader.read(linear.weight), "scale": reader.read(linear.weight_scale)}

    def decode_chunk(self, linear, tensors, rows):
        return tensors["weight"][rows] * tensors["scale"][rows]


def quantize(tensors, keep_decoded=False):
    for name in [name for name in tensors if ".mlp." in name and name.startswith("model.language_model")]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        codes = (tensors[name] / scale).round().to(torch.int16)
        tensors |= {name: codes * scale} if keep_decoded else {name: codes, f"{name}_scale": scale}


def use_int16(folder):
    """Runs in a child, since a format stays registered."""
    DTYPES["I16"] = torch.int16
    CODECS[formats.register(Int16())] = Int16Codec()
    source, ids = made("dense-vlm-bf16"), torch.arange(20)[None]
    int16 = edited(source, folder / "int16", tensors=quantize)
    decoded = edited(source, folder / "decoded", tensors=lambda tensors: quantize(tensors, keep_decoded=True))
    convert_checkpoint(int16, folder / "converted", ConvertRequest())
    wanted, *actual = (
        load_model(f, torch.float32)(ids).logits for f in (decoded, int16, folder / "converted")
    )
    report = check(folder / "converted", gpu="h100", trtllm="1.2.1")
    return report.ok, report.figures, [relative_error(logits, wanted) for logits in actual]


def test_it_is_checked_loaded_and_converted(tmp_path):
    folder = f"pathlib.Path({str(tmp_path)!r})"
    script = f"import json, pathlib, {__name__} as t; print(json.dumps(t.use_int16({folder})))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)
    ok, figures, errors = json.loads(output)
    assert ok and "INT16" in figures["bytes_by_format"]
    assert figures["dequantized"] == ["mlp.gate_up_proj", "mlp.down_proj"]
    assert all(error < 1e-6 for error in errors)
    assert (
        json.loads((tmp_path / "converted/hf_quant_config.json").read_text())["quantization"]["quant_algo"]
        == "W16A16"
    )
