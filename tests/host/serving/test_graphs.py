"""Faults of the PyTorch backend that show only when the host's own loop replays CUDA graphs."""

import contextlib
from unittest import mock

from tests.host import releases
from tests.host.scenarios import serving
from tests.host.serving import soak
from tests.host.serving.workarounds import hosts_padding_slots

# The last prompt gets one chunk beside the others. Batch waiting then holds it back while they decode,
# and the one row that pads their batch finds no free slot.
CROWD = [soak.Job(list(range(n, 2 * n)), 6, None) for n in (3, 4, 5, 24)]
WAITING = {
    "max_batch_size": 4,
    "max_num_tokens": 32,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"tokens_per_block": 16},
    "cuda_graph_config": {"enable_padding": True},
    "batch_wait_timeout_iters": 3,
    "batch_wait_max_tokens_ratio": 0.9,
}


def _same_as_alone(folder, change=contextlib.nullcontext):
    with change(), serving(folder, **WAITING) as llm:
        with llm._executor.engine.control_action():  # pauses the loop, so that all arrive in one step
            results = [soak.submit(llm, job) for job in CROWD]
        together = [result.result(soak.TIMEOUT).outputs[0].token_ids for result in results]
        return [a == b for a, b in zip(together, soak.alone(llm, CROWD), strict=True)]


@releases.only_where(releases.gives_padding_rows_free_slots)
def test_padding_rows_leave_a_half_read_prompt_alone(host, tree, folder):
    assert host.call(_same_as_alone, folder) == [True] * 4
    assert host.call(_same_as_alone, folder, hosts_padding_slots) == [True, True, True, False]


def _with_graphs():
    return mock.patch("trtllm_qwen35.engines.trtllm.defaults._no_graphs_with_vanilla", lambda plan: ())


def _reply_with(folder, attn_backend, change=contextlib.nullcontext):
    with change(), serving(folder, attn_backend=attn_backend, max_batch_size=1, max_seq_len=16) as llm:
        return soak.alone(llm, [soak.Job(list(range(9)), 6, None)])[0]


def test_vanilla_attention_gets_no_graphs(host, folder):
    wanted = host.call(_reply_with, folder, "TRTLLM")
    assert host.call(_reply_with, folder, "VANILLA") == wanted
    assert "CUDA graphs are off" in host.output
    with_graphs = host.call(_reply_with, folder, "VANILLA", _with_graphs)
    assert with_graphs[0] == wanted[0] and with_graphs != wanted
