"""The convolution and the delta rule with state, on the kernels of the host's PyTorch backend.

Host fault: on 1.2.0rc1 its own cached convolutions lose their history in later chunks of a prompt, and
give a one-token prompt the history of the slot's last request.

A batch is `[sequences, 1]`, which must suit CUDA graphs, or `[1, tokens]` with its sequences packed.
`starts`, `slots` and `resumed` may be longer than the batch. `resumed` is false for a new prompt.
As the host's own ops do, these declare no mutation: a compiler would copy every cache on every step.
"""

import torch
from tensorrt_llm._torch.modules.fla.chunk import chunk_gated_delta_rule
from tensorrt_llm._torch.modules.fla.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from tensorrt_llm._torch.modules.mamba.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from torch import Tensor

from .ops import like_first, like_values, log_decay


def _batch(x: Tensor, starts: Tensor, slots: Tensor, resumed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = len(x) if x.shape[1] == 1 else starts.tolist().index(x.shape[1])
    return starts[: count + 1], slots[:count].int(), resumed[:count].bool()


@torch.library.custom_op("trtllm_qwen35::cached_convolution", mutates_args=())
def convolution(
    x: Tensor, weight: Tensor, starts: Tensor, slots: Tensor, resumed: Tensor, states: Tensor
) -> Tensor:
    starts, slots, resumed = _batch(x, starts, slots, resumed)
    weight = weight.squeeze(1)
    # Both kernels overwrite their input, so each gets a copy.
    if x.shape[1] == 1:
        states[slots] = torch.where(resumed[:, None, None], states[slots], 0)
        rows = x[:, 0].clone(memory_format=torch.contiguous_format)
        out = causal_conv1d_update(rows, states, weight, activation="silu", conv_state_indices=slots)
        return out[:, None]
    out = causal_conv1d_fn(
        x[0].t().clone(memory_format=torch.contiguous_format),
        weight,
        query_start_loc=starts.int(),
        cache_indices=slots,
        has_initial_state=resumed,
        conv_states=states,
        activation="silu",
    )
    return out.t().contiguous()[None]


@torch.library.custom_op("trtllm_qwen35::cached_delta_rule", mutates_args=())
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    starts: Tensor,
    slots: Tensor,
    resumed: Tensor,
    states: Tensor,
) -> Tensor:
    starts, slots, resumed = _batch(v, starts, slots, resumed)
    q, k, v, a, b = (x.contiguous() for x in (q, k, v, a, b))
    if v.shape[1] == 1:
        # An infinite decay forgets the slot's last request, with no second pass over the states.
        a = torch.where(resumed[:, None, None], a, torch.inf)
        out = fused_sigmoid_gating_delta_rule_update(
            A_log=A_log,
            a=a,
            dt_bias=dt_bias,
            softplus_beta=1.0,
            softplus_threshold=20.0,
            q=q,
            k=k,
            v=v,
            b=b,
            initial_state_source=states,
            initial_state_indices=slots,
            use_qk_l2norm_in_kernel=True,
        )
        return out.view(v.shape)
    out, final = chunk_gated_delta_rule(
        q=q,
        k=k,
        v=v,
        g=log_decay(a, A_log, dt_bias),
        beta=b.sigmoid(),
        initial_state=torch.where(resumed[:, None, None, None], states[slots], 0),
        output_final_state=True,
        cu_seqlens=starts.to(torch.long, copy=True),  # the kernels cache by tensor, not by value
        use_qk_l2norm_in_kernel=True,
    )
    states[slots] = final.to(states.dtype)
    return out.contiguous()


@torch.library.custom_op("trtllm_qwen35::describe_batch", mutates_args=())
def describe_batch(
    position_ids: Tensor,
    seq_len: Tensor,
    input_pos: Tensor,
    cache_loc: Tensor,
    pages_per_seq: Tensor,
    slot_idx: Tensor,
    page_size: int,
) -> list[Tensor]:
    """Returns `starts`, `slots` and `resumed`, for hosts that do not supply them."""
    starts = torch.nn.functional.pad(seq_len.cumsum(0), (1, 0))
    # Host fault: rows that pad a CUDA graph get any slot outside the batch, which may be a waiting
    # request's. They get the spare one at the end instead.
    return [starts, torch.where(seq_len > 0, slot_idx, len(slot_idx)), input_pos > 0]


@describe_batch.register_fake
def _(position_ids: Tensor, seq_len: Tensor, input_pos: Tensor, *rest: Tensor) -> list[Tensor]:
    starts = seq_len.new_empty(len(seq_len) + 1, dtype=torch.long)
    return [starts, torch.empty_like(rest[2]), torch.empty_like(input_pos, dtype=torch.bool)]


convolution.register_fake(like_first)
delta_rule.register_fake(like_values)
