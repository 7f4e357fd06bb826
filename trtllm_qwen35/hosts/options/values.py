"""The host's options that bear on this model."""

from dataclasses import dataclass
from enum import Enum

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# `trtllm-serve` passes this whether or not the user chose it.
UNSET_BATCH_SIZE = 2048
DEFAULT_SNAPSHOT_INTERVAL = 256
"""The default of those native hosts that have one."""
KV = "kv_cache_config"
SPECULATION = "speculative_config"
SAVE_STATE = "SaveState"
PLAIN_DRAFTING = {
    "use_mtp_vanilla": False,
    "mtp_eagle_one_model": True,
    "use_relaxed_acceptance_for_thinking": False,
    "eagle3_one_model": True,
    "eagle3_model_arch": "llama3",
    "eagle_choices": None,
    "use_dynamic_tree": False,
    "draft_len_schedule": None,
}
"""The host's defaults, with which one model drafts one chain of a fixed length, and accepts exact matches."""
Key = tuple[str, ...]
"""An option's path through the sections of an options file."""

PARALLEL_FLAGS = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "ep_size": "moe_expert_parallel_size",
}
"""Flags of `trtllm-serve`, with their keys in the options file. 1.2.0rc1 does not take the keys as flags."""


class Backend(Enum):
    PYTORCH = "pytorch"
    AUTODEPLOY = "_autodeploy"
    TRANSFORMERS = "transformers"
    LLAMA_CPP = "llama.cpp"


@dataclass(frozen=True)
class Options:
    """The options that bear on a plan. A field is None if the user set nothing."""

    tp_size: int = 1
    world_size: int = 1
    """AutoDeploy's name for the tensor-parallel size. `tp_size` is never less than this."""
    pp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1
    attention_dp: bool = False
    moe_backend: str = "CUTLASS"
    marlin_linears: bool = False
    """`nvfp4_gemm_config` allows Marlin alone."""
    attn_backend: str | None = None
    dtype: str = "auto"
    state_dtype: str = "auto"
    kv_dtype: str = "auto"
    max_batch_size: int | None = None
    max_num_tokens: int = 8192
    max_seq_len: int | None = None
    chunked_prefill: bool | None = None
    max_beam_width: int = 1
    block_reuse: bool | None = None
    attention_window: bool = False
    offloads_kv_cache: bool = False
    """`host_cache_size` gives the KV cache a second pool, in the CPU's memory."""
    pauses_requests: bool = False
    """The scheduler reserves no room for replies, and pauses a request when the KV cache is full."""
    speculation: str | None = None
    draft_tokens: int = 0
    draft_model: str | None = None
    draft_variants: tuple[str, ...] = ()
    """The keys of `PLAIN_DRAFTING` that have another value."""
    captured_layers: tuple[int, ...] | None = None
    lora: bool = False
    cache_transfers: tuple[str, ...] = ()
    """The options that were set among those which move the KV cache between servers or to a store."""
    torch_compile: bool = False
    memory_fraction: float = 0.9
    graph_padding: bool = False
    snapshot_interval: int | None = None
    """Tokens between snapshots of the recurrent state; 0 for snapshots at set offsets only."""
    native_vision: bool = True
    """A native host loads the vision tower unless `disable_mm_encoder` is set."""

    @property
    def head_ranks(self) -> int:
        """The number of ranks that divide the heads, and all weights but the experts'."""
        return 1 if self.attention_dp else self.tp_size

    @property
    def expert_tp_size(self) -> int:
        """The number of ranks that divide each expert."""
        return max(self.tp_size // self.ep_size, 1)
