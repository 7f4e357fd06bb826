"""Downloads that went wrong, and paths and files that people really pass."""

import codecs
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import save_file

from tests.convert.helpers import contents, convert, drop
from tests.fixtures import edited, made, read_tensors
from tests.fixtures.word_rule import HINDI, with_qwens_word_rule
from trtllm_qwen35 import Qwen35Error, check, load_model, open_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.cli import main
from trtllm_qwen35.commands.smoke.prompts import Prompter
from trtllm_qwen35.findings import Severity
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12807982\n"


def errors(report):
    return [finding for finding in report.findings if finding.severity is Severity.ERROR]


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    return edited(EXAMPLE_MODEL, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        ("tokenizer.json", lambda text: POINTER, "lfs-pointer"),
        ("tokenizer.json", lambda text: text[:9000], "file-unreadable"),
        ("tokenizer.json", lambda text: " " * 2**21 + text[:9000], "file-unreadable"),
        ("tokenizer.json", lambda text: '{"error": "Invalid username or password."}', "file-unreadable"),
        ("tokenizer_config.json", lambda text: text[:-9], "file-unreadable"),
        ("config.json", lambda text: POINTER, "lfs-pointer"),
        ("chat_template.jinja", lambda text: "", "template-invalid"),
        ("chat_template.jinja", lambda text: "Entry not found", "template-invalid"),
        ("chat_template.jinja", lambda text: POINTER, "template-invalid"),
    ],
)
def test_a_broken_file_is_named_by_every_command(folder, tmp_path, name, damage, code):
    (folder / name).write_text(damage((folder / name).read_text()))
    (finding,) = errors(check(folder))
    assert (finding.code, finding.place) == (code, str(folder / name)) and finding.fix
    for words in (["convert", folder, tmp_path / "out"], ["smoke", folder]):
        result = run(*words)
        assert result.exit_code == 1 and name in result.output


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("text", [POINTER, "{"])
def test_loading_a_broken_tokenizer_has_one_code_and_names_the_file(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(Qwen35Error, match=rf"error\[tokenizer-unreadable\]: {name}"):
        load_tokenizer(folder)


@pytest.mark.parametrize("share", [0.2, 0.9])
def test_a_shard_whose_tail_is_zeros(tmp_path, share):
    folder = edited(made("dense-vlm-bf16"), tmp_path, shards=2)
    shard = max(folder.glob("*.safetensors"))
    size = shard.stat().st_size
    os.truncate(shard, int(size * (1 - share)))
    os.truncate(shard, size)
    (finding,) = errors(check(folder))
    assert (finding.code, finding.place) == ("shard-damaged", str(shard))
    with pytest.raises(Qwen35Error, match="did not finish"):
        load_model(folder)


def test_padding_rows_of_zeros_are_no_damage(tmp_path):
    folder = edited(made("dense-vlm-bf16"), tmp_path, tensors=drop("lm_head"))
    head = read_tensors(made("dense-vlm-bf16"))["lm_head.weight"].clone()
    head[-len(head) // 4 :] = 0
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file({"lm_head.weight": head}, folder / "model-2.safetensors")
    assert check(folder).ok


def test_a_byte_order_mark_stays_out_of_the_prompt(folder, tmp_path):
    template = folder / "chat_template.jinja"
    template.write_bytes(codecs.BOM_UTF8 + template.read_bytes())
    prompt = Prompter(open_checkpoint(folder)).render([{"role": "user", "content": "Hi"}])
    assert prompt.startswith("<|im_start|>")
    assert "file-encoding" in {finding.code for finding in check(folder, trtllm="1.3.0rc29").findings}
    assert (convert(folder, tmp_path / "out") / template.name).read_bytes().startswith(b"{%")


@pytest.mark.parametrize("value", [torch.nan, 3e38])
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("moe-text-nvfp4", "layers.1.mlp.experts.5.down_proj.weight_scale_2"),
        ("moe-text-fp8", "layers.1.mlp.experts.5.up_proj.weight_scale"),
        ("dense-text-fp8-block", "layers.1.mlp.up_proj.weight_scale"),
    ],
)
def test_a_bad_scale_stops_convert_and_loading(tmp_path, name, scale, value):
    def spoil(tensors):
        tensors[f"model.{scale}"] = torch.full_like(tensors[f"model.{scale}"], value)

    folder = edited(made(name), tmp_path / "in", tensors=spoil)
    for use in (load_model, lambda folder: convert(folder, tmp_path / "out")):
        with pytest.raises(Qwen35Error, match=f"scale-invalid.*{scale}"):
            use(folder)


def test_text_only_keeps_how_words_are_split(tmp_path):
    source = with_qwens_word_rule(edited(made("dense-vlm-bf16"), tmp_path / "in"))
    right = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json")).encode(HINDI)
    out = convert(source, tmp_path / "out", text_only=True)
    assert len(right) == 15 and transformers.AutoTokenizer.from_pretrained(out).encode(HINDI) == right
    (out / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())
    assert load_tokenizer(out).encode(HINDI) == right


@pytest.mark.parametrize("path", ["~nosuchuser/model", "x" * 5000, "a/" + "x" * 300])
def test_a_path_that_cannot_exist(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for words in (
        ["check", path],
        ["recipe", path],
        ["smoke", path],
        ["check", "example", "--config", path],
        ["convert", path, "out"],
        ["convert", "example", path],
        ["convert", "example", f"{path}.gguf", "--to", "gguf"],
    ):
        result = run(*words)
        assert result.exit_code == 1 and "error[" in result.output, words
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_a_folder_without_permission(folder):
    """Root may read anything, so it asks as another user."""
    check(folder)  # which imports what that user may not be able to read
    folder.chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        (finding,) = check(folder).findings
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
    assert (finding.code, finding.message) == ("file-unreadable", "Permission denied")


def test_a_text_in_latin_1(tmp_path):
    (tmp_path / "text.txt").write_bytes("café ".encode("latin-1") * 100)
    base = made("dense-vlm-bf16")
    result = run("smoke", made("dense-vlm-nvfp4-mlp"), "--against", base, "--text", tmp_path / "text.txt")
    assert result.exit_code == 1 and "saved as UTF-8" in result.output


def test_a_config_of_150_mb_is_not_read(folder):
    os.truncate(folder / "config.json", 150 * 10**6)
    assert "has 143.1 MiB" in errors(check(folder))[0].message


@pytest.mark.parametrize(
    ("text", "trtllm", "words"),
    [
        ("".join(f"k{index}: 1\n" for index in range(90_000)), "1.2.1", "thousands of values"),
        ("kv_cache_config: {tokens_per_block: 0}", "1.2.1", "fix: remove kv_cache_config.tokens_per_block"),
        ("max_num_token: 512", "1.2.1", "did you mean max_num_tokens?"),
        ("max_batch_size: '4'", "1.2.0rc1", "without quotes"),
        ("max_batch_size: '4'", "1.3.0rc3", None),
        ("tensor_parallel_size: '1'\nkv_cache_config: {tokens_per_block: '32'}", "1.2.0rc1", None),
    ],
    ids=range(6),
)
def test_options(tmp_path, text, trtllm, words):
    (tmp_path / "opts.yaml").write_text(text)
    found = errors(check(EXAMPLE_MODEL, config=tmp_path / "opts.yaml", trtllm=trtllm))
    assert [words in str(finding) for finding in found] == ([True] if words else [])


def test_a_path_in_a_fix_can_be_pasted(tmp_path):
    inner = edited(EXAMPLE_MODEL, tmp_path / "it's\xa0my model")
    assert shlex.split(str(check(tmp_path).findings[0]).partition("fix: pass ")[2]) == [str(inner)]


KILLED_WHILE_MOVING = """
import os, pathlib, sys
from trtllm_qwen35.cli import main
rename, moved = pathlib.Path.rename, []
def dying(*paths):
    return os.kill(os.getpid(), 9) if len(moved) == 3 else moved.append(rename(*paths))
pathlib.Path.rename = dying
main(sys.argv[1:])
"""


def test_convert_runs_again_after_it_was_killed_while_moving_files(tmp_path):
    (out := tmp_path / "out").mkdir()
    command = [sys.executable, "-c", KILLED_WHILE_MOVING, "convert", "example", out]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert len(os.listdir(out)) == 4 and not (out / "config.json").exists()
    (out / "mine.txt").write_text("mine")
    assert run("convert", "example", out).exit_code == 1
    (out / "mine.txt").unlink()
    assert contents(convert(EXAMPLE_MODEL, out)) == contents(convert(EXAMPLE_MODEL, tmp_path / "whole"))


def test_json_of_millions_of_tiny_values_is_refused_before_it_fills_the_memory(tmp_path):
    (tmp_path / "config.json").write_text('{"a":[' + "[]," * 5_000_000 + "[]]}")
    (found,) = check(tmp_path).findings
    assert found.code == "file-unreadable" and "keys and values" in found.message
