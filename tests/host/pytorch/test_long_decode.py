"""The default recurrent state does not drift over a long reply."""

import pytest
import torch

from tests.fixtures import relative_error
from tests.fixtures.slow_heads import PROMPT, long_reply, slow_heads
from tests.host import scenarios
from tests.host.autodeploy import scenarios as autodeploy
from trtllm_qwen35 import load_model

SIZES = {"max_seq_len": 512, "max_num_tokens": 512}


def _last_logits(backend, folder, ids, cache):
    options = {"dtype": "bfloat16", "kv_cache_config": {"free_gpu_memory_fraction": 0.01} | cache, **SIZES}
    with (scenarios if backend == "pytorch" else autodeploy).loaded(folder, **options) as engine:
        engine.step({0: ids[:PROMPT]})
        return torch.cat([engine.step({0: [token]})[0] for token in ids[PROMPT:]][-16:])


@pytest.mark.parametrize("backend", ["pytorch", pytest.param("_autodeploy", marks=pytest.mark.slow)])
def test_it_follows_transformers_where_a_bf16_state_does_not(host, tmp_path, backend):
    ids = long_reply(folder := slow_heads(tmp_path))
    with torch.no_grad():
        wanted, peer = (
            load_model(folder, dtype)(torch.tensor([ids])).logits[0, -16:]
            for dtype in (torch.float32, torch.bfloat16)
        )
    default, halved = (
        relative_error(host.call(_last_logits, backend, folder, ids, cache), wanted)
        for cache in ({}, {"mamba_ssm_cache_dtype": "bfloat16"})
    )
    assert default < 2 * relative_error(peer, wanted) < halved, (default, halved)
