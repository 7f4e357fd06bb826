"""`check` counts what the host's worker then holds."""

import json

import pytest

from tests.check.support import run_check
from tests.host.speculation import probes
from tests.host.speculation.test_replies import EXAMPLE_SETTINGS, METHODS
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

BATCH, STEP = 4, probes.CHUNKED["max_num_tokens"]


def _held(settings):
    with probes.speculating(EXAMPLE_MODEL, settings, dtype="auto", cuda_graph_config=None) as llm:
        engine = llm._executor.engine
        captured = getattr(engine.model_engine.spec_metadata, "hidden_states", None)
        weights = {p.data_ptr(): p.nbytes for p in engine.model_engine.model.parameters()}  # tied ones once
        return {
            "weights": sum(weights.values()) + getattr(captured, "nbytes", 0),
            "state_per_sequence": probes.state_bytes(llm) // BATCH,
            "kv_per_token": sum(
                2 * layer.shape[3] * layer.shape[4] * layer.itemsize
                for layer in engine.kv_cache_manager.impl.layers
            ),
        }


@pytest.mark.parametrize("method", METHODS)
def test_the_estimate(host, tree, tmp_path, method):
    settings = EXAMPLE_SETTINGS[method]
    options = json.dumps({"speculative_config": settings, "max_num_tokens": STEP})
    counted = run_check(EXAMPLE_MODEL, options, tmp_path, trtllm=tree.name).figures["memory"]
    held = host.call(_held, settings)
    assert counted["weights"] == pytest.approx(held.pop("weights"), rel=0.002)
    assert {name: counted[name] for name in held} == held
