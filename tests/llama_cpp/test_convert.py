"""GGUF files, read back and decoded by the `gguf` package."""

import json
import os
import re
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.fixtures import edited, made, relative_error
from tests.formats.checkpoints import other
from tests.formats.integers import as_gptq, quantized
from tests.llama_cpp.support import to_gguf
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.cli import main
from trtllm_qwen35.engines.llama_cpp.writer import blocks as gguf_blocks
from trtllm_qwen35.weights.codecs import dequantize
from trtllm_qwen35.weights.reader import Reader


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def decoded(tensors, name):
    weight, scale = tensors[f"{name}.weight"], tensors.get(f"{name}.scale")
    values = torch.tensor(gguf.dequantize(weight.data, weight.tensor_type))
    return values * torch.tensor(scale.data).view(-1, *[1] * (values.dim() - 1)) if scale else values


@pytest.mark.parametrize(
    ("find", "name", "kind", "exact"),
    [
        (made, "dense-vlm-bf16", "BF16", True),
        (made, "dense-text-nvfp4-tied", "NVFP4", True),
        (other, "dense-vlm-ct_nvfp4", "NVFP4", True),
        (other, "dense-text-ct_int4", "Q4_0", True),
        (other, "dense-text-gptq", "Q4_0", True),
        (other, "dense-vlm-awq", "Q4_K", False),
        (other, "dense-text-gptq_act_order", "Q8_0", False),
        (made, "dense-text-fp8", "Q8_0", False),
    ],
)
def test_a_weight_is_exact_or_its_rounding_is_reported(tmp_path, find, name, kind, exact):
    findings = to_gguf(find(name), tmp_path / "m.gguf")
    tensors, linears = tensors_of(tmp_path / "m.gguf"), open_checkpoint(find(name)).tensors.linears
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == kind
    weight = dequantize(linears["model.layers.0.mlp.up_proj"], Reader(), torch.float32)
    error = relative_error(decoded(tensors, "blk.0.ffn_up"), weight)
    reported = [
        float(re.search(r"([\d.]+)%", f.message)[1]) / 100 for f in findings if f.code == "gguf-rounded"
    ]
    if exact:
        assert error < 1e-7 and not reported
    else:
        assert max(reported) / 3 < error < 1.5 * max(reported) < 0.01


@pytest.mark.parametrize(("kind", "group"), [("Q4_1", 32), ("Q4_K", 128), ("Q4_K", 512)])
def test_blocks_with_zero_points_keep_their_codes(kind, group):
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(8, 512), dtype=np.uint8)
    zeros = random.integers(16, size=(8, 512 // group)).astype(np.float32)
    scales = random.uniform(0.002, 0.02, zeros.shape).astype(np.float32) * random.choice([-1, 1], zeros.shape)
    pack = getattr(gguf_blocks, kind.lower())
    blocks = pack(codes, scales.astype(np.float32), zeros, gguf_blocks.Rounding())
    steps = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]) / scales.repeat(group, 1)
    assert np.array_equal(np.rint(steps + zeros.repeat(group, 1)), codes)


@pytest.mark.parametrize(
    ("find", "name"),
    [(made, "moe-text-nvfp4"), (other, "moe-vlm-gptq"), (other, "dense-vlm-awq")],
)
def test_four_bit_weights_stay_small(tmp_path, find, name):
    """With zero points, this takes rows that are multiples of 256, as every released model's are."""
    to_gguf(find(name), tmp_path / "m.gguf", text_only=True)
    stored = sum(open_checkpoint(find(name)).bytes_by_format().values())
    assert (tmp_path / "m.gguf").stat().st_size <= 1.15 * stored


def test_the_template_and_every_stop_token_go_along(tmp_path):
    to_gguf(EXAMPLE_MODEL, tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == (EXAMPLE_MODEL / "chat_template.jinja").read_text()
    tokens = fields["tokenizer.ggml.tokens"].contents()
    stops = [tokens[fields[f"tokenizer.ggml.{kind}_token_id"].contents()] for kind in ("eos", "eot")]
    assert stops == ["<|im_end|>", "<|endoftext|>"]
    assert sorted(os.listdir(tmp_path)) == ["m.gguf", "mmproj-m.gguf"]


def refusal_of(folder, tmp_path):
    with pytest.raises(Qwen35Error) as refused:
        to_gguf(folder, tmp_path / "out" / "m.gguf")
    assert not list((tmp_path / "out").glob("*"))
    return refused.value.findings[0]


@pytest.mark.parametrize(
    "change", [{"pre_tokenizer": {"type": "Whitespace"}}, {"pre_tokenizer": None}, {"model": {"vocab": []}}]
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(tmp_path, change):
    file = edited(EXAMPLE_MODEL, tmp_path / "model") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert refusal_of(file.parent, tmp_path).code == "tokenizer-unreadable"


def test_a_scale_beyond_float16_is_refused(tmp_path):
    def overflowing(name, weight):
        stored, values = as_gptq(weight)
        return stored | {"scales": stored["scales"].float() * 1e9}, values

    stored, _ = quantized(made("dense-vlm-bf16"), tmp_path, overflowing)
    assert refusal_of(stored, tmp_path).code == "scale-invalid"


@pytest.mark.parametrize("name", ["m.gguf", "mmproj-m.gguf"])
def test_no_file_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = CliRunner().invoke(main, ["convert", "example", str(tmp_path / "m.gguf"), "--to", "gguf"])
    assert (result.exit_code, f"{name} exists" in result.output) == (1, True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


KILLED = """
import os, pathlib, sys
from trtllm_qwen35.cli import main
real, calls = {function}, []
def dying(*arguments):
    calls.append(1)
    return os.kill(os.getpid(), 9) if len(calls) == {call} else real(*arguments)
{function} = dying
main(sys.argv[1:])
"""


@pytest.mark.parametrize(("function", "call"), [("os.pwrite", 20), ("pathlib.Path.rename", 2)])
def test_a_killed_run_leaves_no_model_and_the_next_one_works(tmp_path, function, call):
    words = ["convert", "example", str(tmp_path / "m.gguf"), "--to", "gguf"]
    script = KILLED.format(function=function, call=call)
    assert subprocess.run([sys.executable, "-c", script, *words]).returncode == -signal.SIGKILL
    assert not (tmp_path / "m.gguf").exists()
    if function == "os.pwrite":
        assert [file.read_bytes()[:4] for file in tmp_path.rglob("*.gguf")] == [bytes(4)]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert sorted(os.listdir(tmp_path)) == ["m.gguf", "mmproj-m.gguf"]


def test_four_bit_weights_convert_without_torch(tmp_path):
    script = "import sys; from trtllm_qwen35.cli import main; main(sys.argv[1:], standalone_mode=False)"
    words = ["convert", "example", tmp_path / "m.gguf", "--to", "gguf"]
    subprocess.run([sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)", *words], check=True)
