"""What a plan takes of one GPU's memory."""

import math
from dataclasses import dataclass

# An estimate of the CUDA context, kernel workspaces and graphs. Not measured on a GPU.
RESERVE_BYTES = 3 << 29
LARGEST_DEFAULT_BATCH = 256
SHORT_CONTEXT = 2048


@dataclass(frozen=True)
class Memory:
    weights: int
    state_per_sequence: int
    """The host allocates this for `max_batch_size` sequences at start-up, used or not."""
    kv_per_token: int
    gpu_bytes: int | None
    workspace_per_sequence: int = 0
    """A step with prompts and decodes needs this. The host doesn't see it when it sizes the KV cache."""
    step: int = 0
    """The activations of a step of `max_num_tokens`, which the host leaves room for."""
    image_workspace: int = 0
    """The vision tower's activations for the largest image. The host doesn't see these either."""
    snapshots: int = 0
    """The pool for prefix reuse, in the CPU's memory."""
    shares_memory: bool = False
    """Whether the CPU's memory is the GPU's."""

    @property
    def free(self) -> int | None:
        """The memory that is left for state, workspace and KV cache; None with no GPU."""
        taken = RESERVE_BYTES + self.weights + self.step + (self.snapshots if self.shares_memory else 0)
        return None if self.gpu_bytes is None else self.gpu_bytes - taken

    @property
    def per_sequence(self) -> int:
        return self.state_per_sequence + self.workspace_per_sequence

    def default_batch_size(self, max_num_tokens: int) -> int:
        """The largest power of two whose state leaves two thirds of the free memory to the KV cache."""
        limit = min(LARGEST_DEFAULT_BATCH, max_num_tokens)
        if self.free is not None and self.state_per_sequence:
            limit = min(limit, self.free // 3 // self.state_per_sequence)
        return 1 << max(limit, 1).bit_length() - 1

    def largest_fraction(self, batch_size: int) -> float:
        """The `free_gpu_memory_fraction` that leaves room for workspaces, rounded down to hundredths."""
        if self.free is None:
            return 1.0
        after_state = self.free - batch_size * self.state_per_sequence
        after_workspace = self.free - batch_size * self.per_sequence
        # Few images reach the largest size, so their workspace never gets more than the KV cache does.
        after_workspace -= min(self.image_workspace, after_workspace // 2)
        return math.floor(100 * after_workspace / after_state) / 100 if after_workspace > 0 else 0.0

    def longest_context(self, batch_size: int, fraction: float) -> int | None:
        """How many tokens the KV cache holds, for one sequence or for all together."""
        if self.free is None:
            return None
        after_state = max(self.free - batch_size * self.state_per_sequence, 0)
        cache_bytes = int(after_state * min(fraction, self.largest_fraction(batch_size)))
        return cache_bytes // max(self.kv_per_token, 1)

    def largest_batch(self) -> int | None:
        """Returns the largest batch that leaves a KV cache of `SHORT_CONTEXT` tokens."""
        if self.free is None:
            return None
        return max((self.free - SHORT_CONTEXT * self.kv_per_token) // max(self.per_sequence, 1), 0)
