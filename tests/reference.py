"""Expected logits for edited checkpoints, from Transformers through `load_model`.

tests/engines/test_load_model.py holds `load_model` itself to ModelOpt's decoders.
"""

import torch

import trtllm_qwen35
from tests.fixtures import expected


def transformers_logits(folder):
    ids, _ = expected(folder)
    with torch.no_grad():
        return ids, trtllm_qwen35.load_model(folder, dtype=torch.float32)(ids, use_cache=False).logits
