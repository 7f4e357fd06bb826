"""The AutoDeploy model's export, with no host: its canonical ops are doubles made of Transformers' code."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.fixtures import edited, expected, made, relative_error
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checks import check_plan
from trtllm_qwen35.engines.autodeploy import routing
from trtllm_qwen35.engines.autodeploy.runtime import ops, rotary
from trtllm_qwen35.engines.autodeploy.runtime.loading import load_planned
from trtllm_qwen35.engines.autodeploy.runtime.model import Qwen35ForCausalLM
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.hosts import source as host
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.target import Target

CPU = torch.device("cpu")
NO_KERNELS = Gpu("A100", 80, 80 << 30)


def attention(q, k, v, is_causal, scale, layout):
    assert layout == "bsnd"
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, None, 0, is_causal, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def convolution(x, weight, bias, stride, padding, dilation, groups, padding_mode):
    return F.conv1d(x.mT, weight, bias, stride, padding, dilation, groups)[..., : x.shape[1]].mT


def prepared_delta_rule(q, k, v, g, beta):
    """1.3.0rc6's op: the caller has normalized and repeated the heads, and computed the gates."""
    state, out = q.new_zeros(len(q), *k.shape[2:], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error)
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * k.shape[3] ** -0.5)
    return torch.stack(out, 1)


def raw_delta_rule(q, k, v, a, b, A_log, dt_bias):
    q, k = (F.normalize(x, dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return prepared_delta_rule(q, k, v, -A_log.exp() * F.softplus(a + dt_bias), b.sigmoid())


def fused_moe(x, chosen, shares, up_gate, bias_1, down, bias_2, dtype, scales):
    up, gate = torch.einsum("th,tkwh->tkw", x, up_gate[chosen]).chunk(2, dim=2)
    return [torch.einsum("tkw,tkhw,tk->th", F.silu(gate) * up, down[chosen], shares)]


DELTA_RULES = {
    "prepared": ("Tensor g, Tensor beta", prepared_delta_rule),
    "raw": ("Tensor a, Tensor b, Tensor A_log, Tensor dt_bias", raw_delta_rule),
}


@pytest.fixture
def host_ops(request, monkeypatch):
    """The ops of a host with no gated-delta op, or with the one that the parameter names."""
    library = torch.library.Library("autodeploy_double", "FRAGMENT")
    namespace = torch._ops._OpNamespace("autodeploy_double")

    def define(name, signature, function, fake):
        library.define(name + signature)
        library.impl(name, function, "CPU")
        library.impl(name, fake, "Meta")

    qkv = "Tensor q, Tensor k, Tensor v"
    define(
        "torch_attention",
        f"({qkv}, bool is_causal, float scale, str layout) -> Tensor",
        lambda *args: attention(*args).contiguous(),
        ops.like_first,
    )
    namespace.torch_rope_with_explicit_cos_sin = lambda q, k, cos, sin, axis: apply_rotary_pos_emb(
        q, k, cos, sin, unsqueeze_dim=axis
    )
    namespace.fused_moe = fused_moe
    if era := getattr(request, "param", None):
        gates, function = DELTA_RULES[era]
        define("torch_gated_delta_rule", f"({qkv}, {gates}) -> Tensor", function, ops.like_values)
        namespace.torch_causal_conv1d = convolution
    for name in ("auto_deploy", "trtllm"):
        monkeypatch.setattr(torch.ops, name, namespace)
    yield
    library._destroy()


def plan_of(folder, **options):
    target = Target(Backend.AUTODEPLOY, NO_KERNELS, Options(dtype="float32", **options))
    return make_plan(open_checkpoint(folder), target)


def exported(plan):
    """As the host does it: from the meta device, on a small example."""
    example = {
        name: torch.ones(2, 4, dtype=torch.long, device="meta") for name in ("input_ids", "position_ids")
    }
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    graph = torch.export.export(Qwen35ForCausalLM(plan), (), example, dynamic_shapes=shapes).module()
    for node in list(graph.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:  # that they are on meta
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


@pytest.mark.parametrize(
    ("name", "host_ops"),
    [("moe-text-nvfp4", None), ("dense-text-nvfp4-tied", "prepared"), ("dense-vlm-mixed", "raw")],
    indirect=["host_ops"],
)
def test_export_has_dynamic_batch_and_length(name, host_ops, stand_in):
    stand_in(NO_KERNELS.sm)
    plan, (ids, logits) = plan_of(made(name)), expected(made(name))
    graph = exported(plan)
    assert "humming_linear" in graph.code and ("humming_experts" in graph.code) == name.startswith("moe")
    assert ("trtllm_qwen35.delta_rule" in graph.code) != ("torch_gated_delta_rule" in graph.code)
    assert ("torch_gated_delta_rule" in graph.code) == name.endswith("mixed")
    load_planned(graph, plan, CPU)
    for batch, length in ((1, 70), (3, 5)):
        inputs = {"input_ids": ids[:, :length], "position_ids": torch.arange(length)[None]}
        actual = graph(**{key: value.repeat(batch, 1) for key, value in inputs.items()})[0]
        assert relative_error(actual, logits[:, :length].repeat(batch, 1, 1)) < 1e-4


def test_no_parameter_is_left_unfilled():
    plan = plan_of(made("dense-vlm-bf16"))
    model = Qwen35ForCausalLM(plan)
    model.added = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(Qwen35Error, match="do not match: added"):
        load_planned(model, plan, CPU)


def test_yarn_is_transformers(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = edited(made("dense-text-fp8"), tmp_path, config=lambda c: c["rope_parameters"].update(yarn))
    theirs = transformers.Qwen3NextConfig(
        head_dim=64, max_position_embeddings=4096, rope_theta=1e7, rope_scaling=yarn | {"rope_theta": 1e7}
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](theirs, CPU)
    config = open_checkpoint(folder).config
    torch.testing.assert_close(rotary.frequencies(config), frequencies.repeat(2), atol=0, rtol=1e-5)
    assert rotary.magnitude(config) == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"tp_size": 2}, "parallel-unsupported"),
        ({"pp_size": 2}, "parallel-unsupported"),
        ({"max_seq_len": 9000}, "prompt-limit"),
    ],
)
def test_options(options, code):
    def codes(**given):
        return {finding.code for finding in check_plan(plan_of(made("dense-vlm-bf16"), **given))}

    assert codes(**options) - codes(max_seq_len=9000, chunked_prefill=True) == {code}


@pytest.mark.parametrize(("native", "ours"), [(False, {"dense", "moe"}), (True, {"dense"})])
def test_a_native_host_keeps_its_own_model(tmp_path, monkeypatch, native, ours):
    files = ["_torch/auto_deploy/models/custom/modeling_qwen3_5_moe.py"]
    for file in files + ["_torch/models/modeling_qwen3_5.py"] * native:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(host, "host_folder", lambda: tmp_path)
    assert {
        kind for kind in ("dense", "moe") if routing.our_folder({"model": made(f"{kind}-vlm-bf16")})
    } == ours
    assert routing.our_folder({"model": made("dense-vlm-bf16"), "model_factory": "TheirOwn"}) is None
