"""Files as people, editors and caches save them give the same model."""

import json
import os

import pytest

from tests.check.support import codes, finding, run_check
from tests.fixtures import edited, expected, made, relative_error
from tests.reference import transformers_logits

NAME = "dense-vlm-recipe"


def assert_same(folder):
    clean, report = run_check(made(NAME)), run_check(folder)
    assert report.figures == clean.figures
    assert [f.code for f in report.findings] == [f.code for f in clean.findings]
    assert relative_error(transformers_logits(folder)[1], expected(folder)[1]) < 1e-4


def resave(file, encoding="utf-8", **options):
    file.write_bytes(
        json.dumps(json.loads(file.read_text()), **options).replace("\n", "\r\n").encode(encoding)
    )


def test_crlf_and_tabs(tmp_path):
    for file in edited(made(NAME), tmp_path, shards=2).glob("*.json"):
        resave(file, indent="\t")
    assert_same(tmp_path)


ONLY_WE_READ = ("hf_quant_config.json", "generation_config.json", "model.safetensors.index.json")


def test_a_byte_order_mark_in_the_files_that_only_we_read(tmp_path):
    edited(made(NAME), tmp_path, shards=2)
    for name in ONLY_WE_READ:
        resave(tmp_path / name, "utf-8-sig")
    assert_same(tmp_path)


@pytest.mark.parametrize("name", ONLY_WE_READ)
def test_utf_16_is_named(tmp_path, name):
    resave(edited(made(NAME), tmp_path, shards=2) / name, "utf-16")
    assert finding(run_check(tmp_path), "file-encoding").place.endswith(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "trtllm"),
    [("config.json", "1.2.1"), ("tokenizer_config.json", "1.2.1"), ("hf_quant_config.json", "1.4.0")],
)
def test_encodings_that_the_hosts_readers_reject_are_named(tmp_path, name, trtllm, encoding):
    resave(edited(made(NAME), tmp_path) / name, encoding)
    found = finding(run_check(tmp_path, trtllm=trtllm), "file-encoding")
    assert found.severity == "error" and found.place.endswith(name) and "UTF-8" in found.fix
    if encoding == "utf-8-sig":
        assert relative_error(transformers_logits(tmp_path)[1], expected(tmp_path)[1]) < 1e-4


def test_quoted_numbers_and_other_letter_case(tmp_path):
    def quote(config):
        text = config["text_config"]
        text.update({key: str(text[key]) for key in ("hidden_size", "num_hidden_layers", "rms_norm_eps")})

    def lower(quant):
        section = quant["quantization"]
        section.update(quant_algo="Mixed_Precision", kv_cache_quant_algo="fp8")
        for entry in section["quantized_layers"].values():
            entry["quant_algo"] = entry["quant_algo"].lower()

    assert_same(edited(made(NAME), tmp_path, config=quote, quant=lower))


def test_a_read_only_hub_cache_of_symlinks_under_an_odd_path(tmp_path):
    blobs = edited(made(NAME), tmp_path / "モデル [v2] é" / "blobs", shards=2)
    snapshot = blobs.parent / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for index, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(index)).name}")
    (snapshot / "consolidated.safetensors").write_bytes(b"a stray file")
    for path in (*blobs.iterdir(), blobs, snapshot):
        path.chmod(0o555)
    before = sorted(os.listdir(snapshot))
    assert_same(snapshot)
    assert sorted(os.listdir(snapshot)) == before


def test_a_stale_index_beside_one_newer_file(tmp_path):
    edited(made(NAME), tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'
    )
    assert codes(run_check(tmp_path)) == set()


def test_one_file_beside_a_whole_set_of_shards_is_ambiguous(tmp_path):
    edited(made(NAME), tmp_path, shards=2)
    (tmp_path / "model.safetensors").symlink_to(made("dense-vlm-bf16") / "model.safetensors")
    assert "both model.safetensors and" in finding(run_check(tmp_path), "index-invalid").message
