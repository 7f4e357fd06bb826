"""The host's model and serving loop on the GPU, with its real Triton kernels, Humming's, and CUDA graphs."""

import json

import pytest
import torch

from tests.fixtures import expected, made
from tests.fixtures.catalog import Spec
from tests.host.conftest import HostProcess, tree
from tests.host.scenarios import errors_of, serving, within
from tests.host.serving import soak
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

from .conftest import ON_GPU

__all__ = ["tree"]
RECIPES = ("dense-vlm-recipe", "moe-vlm-recipe")
# Humming takes no float32. Float16 keeps 11 bits, and the CPU's stand-ins stay within a third of this.
FLOAT16_ERROR = 16 * 2**-11
GRAPHS = {
    "max_batch_size": 4,
    "max_num_tokens": 32,
    "max_seq_len": 128,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"tokens_per_block": 16, "dtype": "auto"},
    "cuda_graph_config": {"enable_padding": True},
}


@pytest.fixture(
    scope="module", params=[pytest.param("gpu", marks=ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)]
)
def host(request, tree):
    on_gpu = request.param == "gpu"
    env = {"HOST_RIG_ON_GPU": 1} if on_gpu else {"HOST_RIG_CAPTURABLE": 1, "HOST_RIG_SM": 90}
    with HostProcess(tree, env=env) as process:
        yield process


def test_each_way_to_cut_a_batch(host):
    folder = made("dense-vlm-recipe")
    errors = host.call(errors_of, folder, *expected(folder), dtype="float16", attn_backend="TRTLLM")
    print(errors)
    assert within(errors, FLOAT16_ERROR), errors
    assert "kernel-rejected" not in host.output


def _replies_and_logits(folder, prompts):
    from tensorrt_llm import SamplingParams

    params = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False, return_generation_logits=True)
    with serving(folder, dtype="float16", gather_generation_logits=True, **GRAPHS) as llm:
        assert llm._executor.engine.model_engine.cuda_graph_runner.graphs
        outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
        return [(output.token_ids, output.generation_logits.float().cpu()) for output in outputs]


@pytest.mark.parametrize("name", RECIPES)
def test_cuda_graphs_give_the_oracles_logits(host, name):
    pytest.importorskip("transformers.models.qwen3_5")
    from tests.fixtures.oracle import oracle

    model = oracle(made(name), Spec.parse(name)).requires_grad_(False)
    prompts = [list(range(length, 2 * length)) for length in (1, 9, 50)]
    for ids, (tokens, logits) in zip(
        prompts, host.call(_replies_and_logits, made(name), prompts), strict=True
    ):
        wanted = model(torch.tensor([ids + tokens]), use_cache=False).logits[0, len(ids) - 1 : -1]
        errors = (logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        print(errors)
        assert errors.median() < FLOAT16_ERROR  # which leaves out a token whose experts a rounding changed


def _answers(questions, **options):
    with serving(EXAMPLE_MODEL, rig={"round_activations": True}, dtype="auto", **GRAPHS, **options) as llm:
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = [
            llm.tokenizer.apply_chat_template(c, tokenize=False, add_generation_prompt=True) for c in chats
        ]
        results = [llm.generate_async(prompt, _greedy()) for prompt in prompts]
        return [result.result(soak.TIMEOUT).outputs[0].text for result in results]


def _greedy():
    from tensorrt_llm import SamplingParams

    return SamplingParams(max_tokens=48)


def test_the_example_model_answers_under_load(host):
    cases = json.loads((EXAMPLE_MODEL / "answers.json").read_text()) * 2
    assert host.call(_answers, [case["prompt"] for case in cases]) == [case["answer"] for case in cases]
