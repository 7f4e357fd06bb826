"""A checkpoint with the 27B's head ratios: 6 query heads a KV head, and 3 value heads a key head."""

import dataclasses

import pytest
import yaml

from tests.fixtures import edited, made
from tests.host import scenarios
from tests.host.autodeploy import scenarios as autodeploy
from tests.host.speculation import probes, references
from tests.reference import transformers_logits
from trtllm_qwen35.checkpoint import open_checkpoint
from trtllm_qwen35.commands.deployment import assess, find_target
from trtllm_qwen35.engines.requests import ServingRequest
from trtllm_qwen35.engines.trtllm.defaults import with_defaults
from trtllm_qwen35.hosts.options.file import parse_options

pytestmark = pytest.mark.every_tree
HEADS = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.fixtures.source import random_tensor

    def widen(tensors):
        for name, (rows, columns) in [(name, t.shape) for name, t in tensors.items() if t.dim() == 2]:
            if name.endswith(("q_proj.weight", "o_proj.weight")):
                shape = (3 * rows, columns) if "q_proj" in name else (rows, 3 * columns)
                tensors[name] = random_tensor(name, shape)

    def declare(config):
        config["text_config"]["num_attention_heads"] = HEADS

    return edited(made("dense-vlm-bf16"), tmp_path_factory.mktemp("ratios"), declare, widen)


@pytest.fixture(scope="module")
def plain(host, folder):
    return host.call(probes.replies, folder, None)


def test_logits(host, folder):
    config = open_checkpoint(folder).config
    assert config.num_attention_heads == 6 * config.num_key_value_heads
    assert config.linear_num_value_heads == 3 * config.linear_num_key_heads
    assert scenarios.within(host.call(scenarios.errors_of, folder, *transformers_logits(folder)))


@pytest.mark.parametrize("method", ["mtp", "eagle3", "ngram"])
def test_each_draft_method_gives_the_plain_replies(host, folder, plain, method):
    assert host.call(probes.replies, folder, references.settings_of(method, 3)) == plain


SIZES = {"dtype": "float32", "max_seq_len": 128, "max_num_tokens": 128, "max_batch_size": 4}
FP8_AND_MTP = {"speculative_config": probes.mtp(2), "kv_cache_config": {"dtype": "fp8"}}


def described(plan):
    modules = [(module.name, module.kernel, module.shapes, module.weight_scale) for module in plan.modules]
    return (
        dataclasses.asdict(plan.target.options),
        modules,
        plan.fp8_kv_cache,
        plan.state,
        plan.memory.per_sequence,
    )


def _workers_plan(folder, backend, options, sm):
    from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig

    if backend == "_autodeploy":
        with autodeploy.loaded(folder, **options) as engine:
            return described(engine.args.create_factory().plan)
    if "speculative_config" in options:
        options = options | {
            "speculative_config": DecodingBaseConfig.from_dict(options["speculative_config"])
        }
    with scenarios.loaded(folder, rig={"sm": sm}, attn_backend="TRTLLM", **options) as engine:
        return described(engine.model.plan)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("pytorch", FP8_AND_MTP),
        ("pytorch", {"enable_chunked_prefill": True, "max_num_tokens": 64}),
        (
            "_autodeploy",
            {"attn_backend": "flashinfer", "kv_cache_config": {"free_gpu_memory_fraction": 0.01}},
        ),
    ],
)
def test_a_workers_plan_is_the_one_that_check_made(host, tree, folder, backend, options):
    """A worker that is not told of the cache or the step plans the first two otherwise."""
    options = SIZES | options
    given = options | {"attn_backend": "TRTLLM"} if backend == "pytorch" else options
    request = ServingRequest(
        folder, backend, "sm90:32GiB", tree.name, parse_options(yaml.safe_dump(given), "o.yaml")
    )
    checked = with_defaults(assess(request, open_checkpoint(folder), find_target(request)).plan)
    assert host.call(_workers_plan, folder, backend, options, 90) == described(checked)
