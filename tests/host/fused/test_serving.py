"""The host's serving loop on the real fused kernels, in Triton's interpreter, and on planted wrong ones."""

import collections
import contextlib
import importlib
from unittest import mock

import pytest
import torch

from tests.fixtures import made
from tests.fixtures.catalog import Spec
from tests.host.reuse import probes
from tests.host.rig.fused import Launches
from tests.host.scenarios import largest, submits_requests
from tests.host.speculation.probes import mtp, speculating

slow = pytest.mark.slow
DENSE, MOE = "dense-vlm-recipe", "moe-vlm-recipe"
PROMPTS = [probes.text(length, length) for length in (1, 9, 20)]
GRAPHS = {"cuda_graph_config": {"batch_sizes": [1, 3]}, "max_batch_size": 3, "max_seq_len": 64}
EXACT = 1e-4


def _serve(folder, drafts=None, is_interpreted=False, **options):
    """Returns the replies, and how often each real kernel ran while they were generated."""
    from triton.runtime.interpreter import InterpretedFunction

    from tests.host.rig import configured

    with speculating(folder, drafts, **GRAPHS | options) as llm:
        assert llm._executor.engine.model_engine.cuda_graph_runner.graphs
        watched = mock.patch.object(
            InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run
        )
        with configured(interpret_fused=is_interpreted), watched as run:
            if not submits_requests(llm):
                return None, None
            results = [probes.submit(llm, prompt, max_tokens=5, presence_penalty=1e-9) for prompt in PROMPTS]
            replies = [probes.replies_of(result)[0] for result in results]
    return replies, collections.Counter(call.args[0].fn.__name__ for call in run.call_args_list)


def error_of(name, replies):
    from tests.fixtures.oracle import oracle

    model, errors = oracle(made(name), Spec.parse(name)).requires_grad_(False), []
    for reply in replies:
        logits = model(torch.tensor([reply.prompt + reply.tokens[:-1]]), use_cache=False).logits[0]
        for place, row in zip(reply.logprobs, logits[len(reply.prompt) - 1 :].log_softmax(-1), strict=True):
            errors += [abs(logprob - row[token].item()) for token, logprob in place.items()]
    return largest(errors)


@slow
@pytest.mark.every_tree
@pytest.mark.parametrize("name", [DENSE, MOE])
def test_the_real_kernels_give_the_oracles_logits_with_mtp_and_without(host, name):
    plain, ran = host.call(_serve, made(name), is_interpreted=True)
    drafted, ran_with_drafts = host.call(_serve, made(name), mtp(2), is_interpreted=True)
    assert "kernel-rejected" not in host.output
    assert error_of(name, plain + drafted) < EXACT and [r.tokens for r in drafted] == [
        r.tokens for r in plain
    ]
    assert len(ran) == (10 if name == MOE else 7) and set(ran_with_drafts) == {*ran, "_commit_kernel"}


@slow
@pytest.mark.parametrize("ep_size", [1, 2])
def test_on_two_ranks(two_ranks, ep_size):
    sizes = {"tensor_parallel_size": 2, "moe_expert_parallel_size": ep_size}
    (replies, ran), _ = two_ranks.call(_serve, made(MOE), mtp(2), is_interpreted=True, **sizes)
    assert error_of(MOE, replies) < EXACT and len(ran) == 11


@slow
def test_the_trials_pass_with_the_real_kernels_in_bfloat16(host):
    host.call(_start, made(MOE), dtype="auto", rig={"interpret_fused": True}, cuda_graph_config=None)
    assert (
        "fused on this GPU: linear attention, attention, experts, sampling, an INT8 MTP head" in host.output
    )


def _start(folder, **options):
    with speculating(folder, mtp(2), **options):
        pass


def _spoil(result, args):
    target = args[2] if result is None else result[0] if isinstance(result, tuple) else result
    target[0] += 1
    return result


def _dawdle(result, args):
    for _ in range(400):
        torch.zeros(1)
    return result


def _fail(result, args):
    raise RuntimeError("no kernel image is available")


class Planted:
    def __init__(self, module, name, change, rank=0):
        self.module, self.name, self.change, self.rank = module, name, change, rank

    def __call__(self):
        from tests.host.rig import mpi

        module = importlib.import_module(f"trtllm_qwen35.layers.fused.{self.module}")
        right = getattr(module, self.name)
        planted = mock.patch.object(module, self.name, lambda *args: self.change(right(*args), args))
        return planted if self.rank == mpi.RANK else contextlib.nullcontext()


FAULTS = {
    "delta_rule": (Planted("delta_rule", "delta_rule", _spoil), "linear attention differs"),
    "convolve": (Planted("delta_rule", "convolve", _spoil), "linear attention differs"),
    "commit": (Planted("delta_rule", "commit", _spoil), "linear attention differs"),
    "prepare": (Planted("attention", "prepare_attention", _spoil), "for attention differs"),
    "gate": (Planted("attention", "gate_attention", _fail), "for attention can't be compiled or run"),
    "combine": (Planted("experts", "combine", _spoil), "experts differs"),
    "swiglu": (Planted("experts", "swiglu", _dawdle), "times as long as the unfused path"),
    "choose": (Planted("sampling", "choose", _spoil), "sampling chooses other tokens"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "delta_rule")) for name in FAULTS]
)
def test_a_wrong_or_slow_kernel_is_dropped_and_the_replies_are_right(host, name):
    fault, words = FAULTS[name]
    replies, _ = host.call(_serve, made(MOE), mtp(2), change=fault)
    assert host.output.count("warning[kernel-rejected]") == 1 and words in host.output
    assert error_of(MOE, replies) < EXACT


@slow
def test_a_kernel_that_fails_on_one_rank_is_dropped_on_both(two_ranks):
    fault = Planted("sampling", "choose", _spoil, rank=1)
    (replies, _), _ = two_ranks.call(_serve, made(MOE), change=fault, tensor_parallel_size=2)
    assert "failed on another rank" in two_ranks.ranks[0].output and error_of(MOE, replies) < EXACT


def _launches(folder, drafts, env):
    with speculating(folder, drafts, env=env, **GRAPHS) as llm:
        *_, graph = llm._executor.engine.model_engine.cuda_graph_runner.graphs.values()
        with torch.inference_mode(), Launches() as counter:
            for function, args, kwargs, _ in graph.calls:
                function(*args, **kwargs)
    return counter.counts


def test_a_speculative_step_sorts_nothing_and_commits_once_and_the_switch_turns_it_off(host):
    fused = host.call(_launches, made(DENSE), mtp(3), {})
    assert [fused[name] for name in ("convolve", "delta_rule", "commit", "choose", "sort", "topk")] == [
        3,
        3,
        1,
        1,
        0,
        0,
    ]
    unfused = host.call(_launches, made(DENSE), mtp(3), {"TRTLLM_QWEN35_FUSED": "0"})
    assert not {"convolve", "prepare_attention", "choose"} & set(unfused) and unfused.total() > fused.total()
