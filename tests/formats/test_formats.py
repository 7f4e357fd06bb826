"""Other quantizers' files: read, decoded and converted as their own libraries read them."""

import gzip
import json

import pytest
import torch

from tests.convert.helpers import contents, convert, drop, largest_error, logits_of, read, rename
from tests.fixtures import SHARED, edited, expected, read_tensors, relative_error
from trtllm_qwen35 import Qwen35Error, load_model, open_checkpoint, smoke
from trtllm_qwen35.checkpoint import patterns
from trtllm_qwen35.checkpoint.metadata import parse_metadata
from trtllm_qwen35.formats import INT4, recognise_any_size
from trtllm_qwen35.weights.codecs import decode, dequantize, encoded, row_chunks
from trtllm_qwen35.weights.reader import Reader

from .checkpoints import OTHERS, other, with_libraries

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("name", OTHERS)
def test_logits_match_the_librarys_own_decoding(name):
    assert open_checkpoint(other(name)).findings == ()
    assert largest_error(other(name), other(name)) < 1e-4


@pytest.mark.parametrize("name", OTHERS)
def test_convert_keeps_the_quantizers_tensors_and_repairs_its_metadata(tmp_path, name):
    def stale(config):
        for key in ("ignore", "modules_to_not_convert", "dynamic"):
            config["quantization_config"].pop(key, None)

    source = edited(other(name), tmp_path / "in", stale, rename("model.", "module.model."), shards=2)
    out = convert(source, tmp_path / "out")
    wanted, written = read_tensors(other(name)), read_tensors(out)
    assert written.keys() == wanted.keys()
    assert all(torch.equal(written[key].float(), tensor.float()) for key, tensor in wanted.items())
    assert open_checkpoint(out).findings == ()
    assert open_checkpoint(out).metadata.quantizer is open_checkpoint(source).metadata.quantizer
    assert contents(convert(out, tmp_path / "again")) == contents(out)


@pytest.mark.parametrize("name", ["dense-vlm-ct_mixed", "dense-vlm-awq", "dense-vlm-qwen_fp8"])
def test_convert_to_fp16_and_smoke(tmp_path, name):
    ids, logits = expected(other(name))
    assert relative_error(logits_of(convert(other(name), tmp_path / "out", "float16"), ids), logits) < 1e-3
    assert smoke(other(name), max_tokens=2).ok


@pytest.mark.slow
def test_transformers_own_quantizers_load_what_convert_writes(tmp_path):
    names = [name for name in OTHERS if name.startswith("dense") and ("-ct_" in name or "qwen" in name)]
    folders = []
    for name in names:
        folders += [convert(other(name), tmp_path / name), other(name)]
        folders += [convert(other(name), tmp_path / f"{name}-text", text_only=True), other(name)]
    with_libraries("stock", *folders)


@pytest.mark.parametrize("name", [name for name in OTHERS if name.startswith("dense")])
def test_a_linear_is_known_without_its_config_and_decodes_in_runs(name):
    linear = open_checkpoint(other(name)).tensors.linears["model.layers.0.linear_attn.in_proj_qkv"]
    assert recognise_any_size(linear.name, {t.name.rpartition(".")[2]: t for t in linear.tensors}) == linear
    runs = [decode(linear, encoded(linear, Reader()), torch.float32, rows) for rows in row_chunks(linear, 1)]
    assert len(runs) == 8 and torch.equal(torch.cat(runs), dequantize(linear, Reader(), torch.float32))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("dense-text-gptq", drop(f"{DOWN}.qzeros"), f"tensor-missing.*{DOWN}.qzeros"),
        (
            "dense-text-ct_nvfp4a16",
            drop(f"{DOWN}.weight_global"),
            f"tensor-missing.*{DOWN}.weight_global_scale",
        ),
        ("dense-text-ct_int4", lambda t: t[f"{DOWN}.weight_packed"].resize_(256, 48), "tensor-misshapen"),
        ("dense-text-gptq", lambda t: t[f"{DOWN}.g_idx"].add_(1), "scale-invalid.*g_idx"),
        ("dense-text-gptq", lambda t: t[f"{DOWN}.scales"].div_(0), "scale-invalid"),
        ("dense-text-ct_fp8", lambda t: t.update({f"{DOWN}.qzeros": torch.ones(1)}), "tensor-unexpected"),
    ],
)
def test_broken_files_are_named(tmp_path, name, edit, message):
    def on_copies(tensors):
        tensors.update({key: tensor.clone() for key, tensor in tensors.items()})
        edit(tensors)

    with pytest.raises(Qwen35Error, match=message):
        load_model(edited(other(name), tmp_path, tensors=on_copies))


def test_lost_zero_points_are_not_taken_for_a_symmetric_export(tmp_path):
    with pytest.raises(Qwen35Error, match=r"tensor-missing.*weight_zero_point"):
        load_model(edited(other("moe-text-ct_int4_asym"), tmp_path, tensors=drop("weight_zero_point")))


@pytest.mark.parametrize(
    "pattern", ["(.|..|.*)*(.|..)*\\d\\d\\d", "((((a{999}){999}){999}){999})", "(", "(" * 900]
)
def test_a_pattern_in_a_config_cannot_hang_or_crash_the_reader(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(patterns, "BUDGET_SECONDS", 0.1)
    ignore = [f"re:{pattern}"] * 50
    folder = edited(
        other("dense-text-ct_int4"), tmp_path, lambda c: c["quantization_config"].update(ignore=ignore)
    )
    assert open_checkpoint(folder).tensors.linears[DOWN].format is INT4


@pytest.mark.parametrize(
    ("file", "declared"),
    [
        (
            "unsloth-Qwen3.8-27B-NVFP4/config.json",
            {
                DOWN: "NVFP4",
                "model.layers.60.mlp.down_proj": "FP8_PER_CHANNEL_PER_TOKEN",
                "lm_head": "FP8_PER_CHANNEL_PER_TOKEN",
                "model.layers.0.linear_attn.in_proj_a": "",
            },
        ),
        *(
            (
                file,
                {
                    "model.layers.1.mlp.experts.0.gate_proj": "FP8_PB_WO",
                    "model.layers.1.mlp.gate": "",
                    "lm_head": "",
                },
            )
            for file in ("Qwen3.5-122B-A10B-FP8/config.json", "Qwen3.8-2.4T-A95B-FP8/config.json.gz")
        ),
    ],
)
def test_published_configs(file, declared):
    path = SHARED / "published" / file
    if not path.exists():
        pytest.skip("../shared/published is absent")
    raw = json.loads(gzip.decompress(path.read_bytes())) if file.endswith(".gz") else read(path.parent)
    assert {name: parse_metadata(raw, {}).declared(name) for name in declared} == declared
