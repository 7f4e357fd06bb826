"""The index of snapshots, the plan's choices, and the embedded engine's last conversation."""

import pytest
import torch

from tests.check.support import finding, run_check
from tests.fixtures import made, relative_error
from trtllm_qwen35 import load_model
from trtllm_qwen35.engines.embedded.runtime.conversation import Conversation, continues_prompts, forward
from trtllm_qwen35.reuse.index import INTERVAL, SnapshotIndex
from trtllm_qwen35.reuse.turns import Headers, Turns

HEADERS = Headers(assistant=(257, 1), user=(257, 2), tool_result=(257, 2, 3))


def turn(header, length, filler=9):
    return [*header, *[filler] * (length - len(header))]


START = turn((257, 4), 320) + turn(HEADERS.user, 320)
LOOP = turn(HEADERS.assistant, 64) + turn(HEADERS.tool_result, 64)
CUE = turn(HEADERS.assistant, 4)


def test_a_tools_result_is_no_user_message():
    assert HEADERS.turns(START + LOOP * 2 + CUE) == Turns(896, 640, 320)
    assert HEADERS.turns(START + LOOP + turn(HEADERS.user, 32) + CUE) == Turns(800, 800, 320)
    assert HEADERS.turns([5] * 70) == Headers().turns(START[:70]) == Turns(69)


def read(index, tokens, step=2048, owner=None):
    """Returns where the prompt starts, and where it takes snapshots."""
    prompt = index.prefixes(tokens, HEADERS.turns(tokens), owner)
    position = start = index.deepest(prompt)
    index.begin(prompt, start)
    taken = []
    while (position := index.chunk_end(prompt, position, min(position + step, len(tokens)))) < len(tokens):
        if index.wants(prompt, position):
            index.claim(prompt, position)
            taken.append(position)
    return start, taken


def test_a_long_tool_loop_evicts_neither_the_system_prompt_nor_the_users_message():
    index = SnapshotIndex(4, 32)
    assert read(index, START + CUE) == (0, [320, 640])
    for count in range(1, 10):
        assert read(index, START + LOOP * count + CUE) == (512 + 128 * count, [640 + 128 * count])
    assert read(index, START + turn(HEADERS.assistant, 64, 8) + turn(HEADERS.user, 32) + CUE)[0] == 640
    assert read(index, START[:320] + turn(HEADERS.user, 99, 8) + CUE)[0] == 320


def test_a_branch_point_gets_a_snapshot_on_second_sight():
    index = SnapshotIndex(4, 32)
    assert [read(index, [5] * 600 + [tail] * 20)[0] for tail in (6, 7)] == [0, 0]
    assert read(index, [5] * 600 + [8] * 20)[0] == 576
    assert read(index, [5] * 600 + [8] * 20, owner="salt")[0] == 0


def test_snapshots_at_intervals_cut_no_chunk_and_do_not_empty_the_pool():
    index = SnapshotIndex(4, 32)
    read(index, [6] * 300)
    read(index, START + CUE)
    assert read(index, [5] * (5 * INTERVAL + 2000), step=3008)[1] == [9024, 18048, 27072, 36096, 42944]
    assert read(index, START + CUE)[0] == 640


@torch.inference_mode()
def test_the_embedded_engine_goes_on_from_its_last_conversation():
    model = load_model(made("dense-vlm-bf16"), torch.float32)
    if not continues_prompts(model):
        whole, first = forward(model, START[:40], None), forward(model, START[:36], None)
        assert relative_error(forward(model, START[36:40], first.past_key_values).logits, whole.logits) > 1e-3
        return
    conversation, other = (
        Conversation(model, HEADERS, 4),
        START + turn(HEADERS.assistant, 70, 8) + turn(HEADERS.user, 9),
    )
    requests = [(START + CUE, None, 0), (START + LOOP + CUE, None, 640), (START + LOOP + CUE, None, 768)]
    requests += [(other + CUE, None, 640), (START + LOOP + CUE, None, 640), (START + LOOP + CUE, "salt", 0)]
    for tokens, salt, wanted in requests:
        output, reused = conversation.read(tokens, salt)
        assert reused == wanted and relative_error(output.logits, forward(model, tokens, None).logits) < 1e-5
        forward(model, [7], output.past_key_values)  # A reply changes the cache.


def checked(options="", tmp_path=None, name="dense-vlm-nvfp4-kv", **flags):
    (tmp_path / "opts.yaml").write_text(options)
    return run_check(
        made(name), config=tmp_path / "opts.yaml", **{"gpu": "rtx5090", "trtllm": "1.2.1"} | flags
    )


def test_reuse_is_on_by_default_and_wins_over_a_declared_fp8_cache(tmp_path):
    report = checked("max_seq_len: 4096\nmax_num_tokens: 512", tmp_path)
    assert "snapshots of the state" in dict(report.summary)["reuse"]
    assert "block reuse" in finding(report, "kv-cache").message
    assert not {"prompt-limit", "block-reuse"} & {found.code for found in report.findings}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("kv_cache_config: {dtype: fp8}", "16-bit KV cache"),
        ("pipeline_parallel_size: 2", "pipeline stages"),
        ("attn_backend: FLASHINFER", "FLASHINFER"),
        ("enable_chunked_prefill: false", "needs chunked prefill"),
        ("kv_cache_config: {max_attention_window: [512]}", "max_attention_window"),
        ("kv_cache_config: {host_cache_size: 1000000}", "host_cache_size"),
        ("backend: _autodeploy", "the PyTorch backend"),
    ],
)
def test_where_it_cannot_be_on_a_note_says_so(tmp_path, options, cause):
    report = checked(options, tmp_path)
    found = finding(report, "block-reuse")
    assert found.severity == "note" and cause in found.message and "reuse" not in dict(report.summary)


@pytest.mark.parametrize(("setting", "line"), [("0.001", "3 snapshots"), ("0", "")])
def test_one_setting_sizes_the_pool(tmp_path, monkeypatch, setting, line):
    monkeypatch.setenv("TRTLLM_QWEN35_SNAPSHOT_GIB", setting)
    assert dict(checked("", tmp_path).summary).get("reuse", "").partition(" of ")[0] == line
