import contextlib
import os

import pytest
import torch

from tests.humming.stand_in import humming_on_the_cpu
from trtllm_qwen35.layers.humming.gemm import gemm_for
from trtllm_qwen35.planning import humming

pytest.register_assert_rewrite("tests.api.agent")
torch.set_num_threads(1)  # the models are tiny, and xdist workers already take the cores


@pytest.fixture(autouse=True)
def default_switches(monkeypatch):
    """Keep the developer's own switches out of the tests."""
    for name in [name for name in os.environ if name.startswith("TRTLLM_QWEN35")]:
        monkeypatch.delenv(name)


@pytest.fixture
def stand_in(monkeypatch):
    """Humming on the CPU. Call it with a compute capability."""
    monkeypatch.setattr(humming, "ACTIVATION_DTYPES", (*humming.ACTIVATION_DTYPES, "float32"))
    with contextlib.ExitStack() as stack:
        yield lambda sm: stack.enter_context(humming_on_the_cpu(lambda: sm))
    gemm_for.cache_clear()
