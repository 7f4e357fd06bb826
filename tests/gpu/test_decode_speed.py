"""The benchmark can't be timed without a GPU. This keeps it in working order."""

import pytest

from benchmarks.decode_speed import compare
from benchmarks.synthetic import write_with_mtp
from tests.host.conftest import tree

__all__ = ["tree"]
TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "vocab_size": 512,
    "num_attention_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


@pytest.mark.slow
def test_it_reports_every_target(tree, tmp_path):
    folder = write_with_mtp("35B-A3B", tmp_path / "35B-A3B", **TINY)
    rows = list(
        compare(tree, folder, {"HOST_RIG_CAPTURABLE": 1, "HOST_RIG_SM": 90}, prompt_tokens=16, repeats=1)
    )
    assert sum("target" in row for row in rows) == 5, rows
