"""What differs between the host's source trees, where a test must know it before the host is imported."""

import pytest

from tests.host.rig.process import HOST_TRANSFORMERS

# It has neither Qwen3-Next nor the vision tower of Qwen3-VL.
OLDEST_TRANSFORMERS = "4.56.0"


def only_where(question):
    """Marks a test that means nothing on a tree for which the answer is no. It is not collected there."""
    return pytest.mark.trees.with_args(question)


def except_where(question):
    return only_where(lambda tree: not question(tree))


def _source(tree, path):
    return (tree / "tensorrt_llm" / path).read_text()


def has_own_qwen3_next_config(tree):
    """Such a tree collides with Transformers 4.57's. The others import that one, and so need it."""
    return "class Qwen3NextConfig" in _source(tree, "_torch/models/modeling_qwen3_next.py")


def unaided_transformers(tree):
    """The Transformers under which the tree imports with none of our adapters."""
    return OLDEST_TRANSFORMERS if has_own_qwen3_next_config(tree) else HOST_TRANSFORMERS


def takes_one_token_for_a_decode(tree):
    """Whether its AutoDeploy tells prompts from decodes by their lengths."""
    return "num_prefill = sum(" in _source(tree, "_torch/auto_deploy/custom_ops/attention_interface.py")


def pads_graphs_with_a_request(tree):
    """Whether its AutoDeploy fills a CUDA graph's spare rows with a request that has a slot of its own."""
    return "padding_dummy_request" in _source(tree, "_torch/auto_deploy/shim/ad_executor.py")


def has_free_mem_ratio(tree):
    """Whether its AutoDeploy has this option. If not, `kv_cache_config` sets the cache's share of memory."""
    return "free_mem_ratio" in _source(tree, "_torch/auto_deploy/llm_args.py")


def has_resource_handlers(tree):
    return "class StateResourceHandler" in _source(
        tree, "_torch/auto_deploy/custom_ops/attention_interface.py"
    )


def gives_padding_rows_free_slots(tree):
    """Of its PyTorch backend's recurrent state."""
    source = _source(tree, "_torch/pyexecutor/mamba_cache_manager.py")
    return "def reorder_state_indices_when_padding_requests" in source


def quantizes_gated_attention(tree):
    return "and not self.attn_output_gate" not in _source(tree, "_torch/modules/attention.py")


def has_a_config_with_a_mutable_default(tree):
    """In its AutoDeploy. A Transformers that makes dataclasses of configs refuses that."""
    file = tree / "tensorrt_llm/_torch/auto_deploy/models/custom/modeling_eagle.py"
    return file.is_file() and "_drafter_defaults: Dict" in file.read_text()


def chunks_prompts(tree, backend):
    path = "_torch/auto_deploy/shim/ad_executor.py"
    return backend == "pytorch" or "enable_chunked_prefill" in _source(tree, path)
