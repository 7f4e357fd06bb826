"""The rig against oracles that we didn't write: Transformers, ModelOpt and the host's Triton kernels."""

import json
import shutil
import urllib.request

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.host import releases, rig
from tests.host.other_models import make_llama, make_qwen3_next, reference_logits
from tests.host.releases import unaided_transformers
from tests.host.rig import formats
from tests.host.rig.engine import Engine
from tests.host.rig.process import HostProcess, RemoteError, Server

TOKENS = list(range(5, 45))  # more than one block of the KV cache
EXACT = 1e-5
FP8 = torch.float8_e4m3fn


def unaided(tree):
    """These tests are of the rig alone."""
    return {"transformers": unaided_transformers(tree), "env": {"TRTLLM_QWEN35": "0"}}


@pytest.fixture(scope="module")
def host(tree):
    with HostProcess(tree, **unaided(tree)) as process:
        yield process


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def qwen3_next(tmp_path_factory):
    return make_qwen3_next(tmp_path_factory.mktemp("qwen3_next"))


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def load(folder, backend="VANILLA", kv_dtype="auto", **options):
    cache = {"enable_block_reuse": False, "dtype": kv_dtype}
    return Engine.load(folder, attn_backend=backend, kv_cache_config=cache, max_batch_size=4, **options)


def prefill_and_decode(folder, *args, **machine):
    with rig.configured(**machine):
        engine = load(folder, *args)
        return torch.cat([engine.step({1: new})[1] for new in (TOKENS[:-2], TOKENS[-2:-1], TOKENS[-1:])])


@pytest.mark.parametrize("backend", ["VANILLA", "TRTLLM"])
@pytest.mark.parametrize("model", ["llama", "qwen3_next"])
def test_logits_match_transformers(host, request, model, backend):
    folder = request.getfixturevalue(model)
    assert error(host.call(prefill_and_decode, folder, backend), reference_logits(folder, TOKENS)) < EXACT


@pytest.mark.parametrize("backend", ["VANILLA", "TRTLLM"])
def test_bf16_is_close(host, tmp_path, backend):
    folder = make_qwen3_next(tmp_path, torch.bfloat16, num_experts_per_tok=4)  # no routing ties to flip
    assert error(host.call(prefill_and_decode, folder, backend), reference_logits(folder, TOKENS)) < 0.05


def mixed_batches(folder, backend):
    engine = load(folder, backend)
    engine.step({1: TOKENS[:9], 2: TOKENS[20:25]})
    engine.free(2)
    mixed = engine.step({1: TOKENS[9:10], 3: TOKENS[:4]})
    reordered = engine.step({3: TOKENS[4:5], 1: TOKENS[10:11]})
    return torch.cat([mixed[3], reordered[3], mixed[1], reordered[1]])


@pytest.mark.parametrize("backend", ["VANILLA", "TRTLLM"])
def test_requests_share_a_batch_and_reuse_slots(host, qwen3_next, backend):
    expected = reference_logits(qwen3_next, TOKENS)[[0, 1, 2, 3, 4, 9, 10]]
    assert error(host.call(mixed_batches, qwen3_next, backend), expected) < EXACT


def one_token_prompt(folder):
    return load(folder).step({1: TOKENS[:1]})[1]


def test_one_token_prompt(host, qwen3_next):
    assert error(host.call(one_token_prompt, qwen3_next), reference_logits(qwen3_next, TOKENS[:1])) < EXACT


def later_chunks(folder, backend):
    engine = load(folder, backend, enable_chunked_prefill=True)
    engine.step({1: TOKENS[:30]})
    return torch.cat([engine.step({1: new}, as_context={1})[1] for new in (TOKENS[30:39], TOKENS[39:])])


@pytest.mark.parametrize("backend", ["VANILLA", "TRTLLM"])
def test_chunked_prefill(host, llama, backend):
    assert error(host.call(later_chunks, llama, backend), reference_logits(llama, TOKENS)[30:]) < EXACT


def test_host_fault_shows_chunked_prefill_loses_state(host, qwen3_next):
    expected = reference_logits(qwen3_next, TOKENS)[30:]
    assert error(host.call(later_chunks, qwen3_next, "VANILLA"), expected) > 0.01


def test_host_fault_shows_one_key_head_is_misread(host, tmp_path):
    folder = make_qwen3_next(tmp_path, linear_num_key_heads=1, linear_num_value_heads=3)
    assert error(host.call(prefill_and_decode, folder), reference_logits(folder, TOKENS)) > 0.01


def one_linear_attention_layer(folder, interpret):
    engine = load(folder)
    del engine.model.model.layers[1:]  # the interpreter is slow
    with rig.configured(interpret_triton=interpret):
        return torch.cat([engine.step({1: new})[1] for new in (TOKENS[:3], TOKENS[3:4])])


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "dtype", "tolerance"),
    [(2, 2, torch.float32, EXACT), (1, 3, torch.float32, EXACT), (1, 2, torch.bfloat16, 0.01)],
)
def test_stand_ins_match_the_triton_kernels(host, tmp_path, key_heads, value_heads, dtype, tolerance):
    folder = make_qwen3_next(
        tmp_path, dtype, linear_num_key_heads=key_heads, linear_num_value_heads=value_heads
    )
    ours, theirs = (host.call(one_linear_attention_layer, folder, interpret) for interpret in (False, True))
    assert error(ours, theirs) < tolerance


def operations_in_decode(folder, backend):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.name())
            return func(*args, **(kwargs or {}))

    engine = load(folder, backend)
    engine.step({1: TOKENS[:3]})
    inputs = engine.prepare({1: TOKENS[3:4]})
    with Watch():
        engine.forward(inputs)
    return seen


@pytest.mark.parametrize("backend", ["VANILLA", "TRTLLM"])
def test_kernels_are_opaque_to_dispatch_modes(host, qwen3_next, backend):
    seen = host.call(operations_in_decode, qwen3_next, backend)
    assert {"trtllm::causal_conv1d_update", "trtllm::fused_moe"} <= seen
    assert not seen & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::where"}


def by_modelopt(algorithm, weight):
    """The tensors that a checkpoint holds for this weight, and the weight that they stand for."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    # Fused projections must share a scale, or the host would encode them again.
    amax = torch.tensor(0.5)
    if algorithm == "NVFP4":
        packed, scale, scale_2 = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=amax / (6 * 448))
        stored = {"weight_scale": scale, "weight_scale_2": scale_2, "input_scale": torch.tensor(0.02)}
        meant = packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    elif algorithm == "FP8_BLOCK_SCALES":
        packed, scale = FP8QTensor.quantize(weight, block_sizes={-1: 128, -2: 128})
        stored = {"weight_scale_inv": scale}
        meant = packed.dequantize(torch.float32, scale=scale, block_sizes={-1: 128, -2: 128})
    else:
        per_tensor = algorithm == "FP8"
        packed, scale = FP8QTensor.quantize(weight, **({"scales": amax / 448} if per_tensor else {"axis": 0}))
        stored = {
            "weight_scale": scale.squeeze(),
            **({"input_scale": torch.tensor(0.1)} if per_tensor else {}),
        }
        meant = packed.dequantize(torch.float32, scale=scale)
    return {"weight": packed._quantized_data, **stored}, meant


def quantize(source, folder, algorithm):
    """A checkpoint with quantized attention and MLPs, and the logits of its dequantized twin."""
    stored, meant = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in meant if name.endswith("_proj.weight") and "linear_attn" not in name]:
        tensors, meant[name] = by_modelopt(algorithm, meant[name])
        stored.update({name.removesuffix("weight") + key: value for key, value in tensors.items()})
    for name, tensors in {"stored": stored, "meant": meant}.items():
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    group = {"NVFP4": 16, "FP8_BLOCK_SCALES": 128}.get(algorithm)
    settings = {"quant_algo": algorithm, "group_size": group, "exclude_modules": ["lm_head", "*linear_attn*"]}
    (folder / "stored" / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder / "stored", reference_logits(folder / "meant", TOKENS)


@pytest.mark.parametrize(
    ("model", "algorithm", "sm"),
    [
        ("llama", "NVFP4", 120),
        ("llama", "FP8", 120),
        ("llama", "FP8", 89),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN", 120),
        ("llama", "FP8_BLOCK_SCALES", 90),
        ("qwen3_next", "NVFP4", 120),
        ("qwen3_next", "FP8", 120),
        ("qwen3_next", "FP8_BLOCK_SCALES", 90),
    ],
)
def test_quantized_weights_mean_what_modelopt_says(host, request, tmp_path, model, algorithm, sm):
    folder, expected = quantize(request.getfixturevalue(model), tmp_path, algorithm)
    assert error(host.call(prefill_and_decode, folder, sm=sm), expected) < EXACT
    rounded = host.call(prefill_and_decode, folder, sm=sm, round_activations=True)
    assert 0.005 < error(rounded, expected) < (0.6 if algorithm == "NVFP4" else 0.3)


@pytest.mark.parametrize(
    ("algorithm", "backend", "sm"),
    [("FP8", "VANILLA", 120), ("FP8", "TRTLLM", 120), ("NVFP4", "TRTLLM", 100)],
)
def test_fp8_cache_and_quantized_attention_output(host, llama, tmp_path, algorithm, backend, sm):
    folder, expected = quantize(llama, tmp_path, algorithm)
    assert error(host.call(prefill_and_decode, folder, backend, "fp8", sm=sm), expected) < EXACT
    rounded = host.call(prefill_and_decode, folder, backend, "fp8", sm=sm, round_activations=True)
    assert 0.005 < error(rounded, expected) < 0.6


@pytest.mark.parametrize(("sm", "message"), [(120, "Promotion for Float8"), (100, "Fp4QuantizedTensor")])
@releases.only_where(releases.quantizes_gated_attention)
def test_host_fault_shows_output_gate_meets_quantized_attention(
    host, tree, qwen3_next, tmp_path, sm, message
):
    folder, _ = quantize(qwen3_next, tmp_path, "NVFP4")
    with pytest.raises(RemoteError, match=message):
        host.call(prefill_and_decode, folder, "TRTLLM", "fp8", sm=sm)


def test_nvfp4_rounding_matches_modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = torch.randn(130, 96, generator=torch.Generator().manual_seed(0))
    packed, scale, scale_2 = NVFP4QTensor.quantize(x, 16)
    expected = packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    with rig.configured(round_activations=True):
        assert error(formats.from_nvfp4(*formats.to_nvfp4(x / scale_2)) * scale_2, expected) < EXACT


def test_swizzle_follows_the_kernels_formula():
    scales = torch.randint(1, 255, (130, 6), dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(130), torch.arange(6), indexing="ij")
    place = r // 128 * 128 * 8 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    assert torch.equal(formats.swizzle(scales)[place], scales)


def call_op(name, n, k, sm):
    def zeros(*shape, dtype=FP8):
        return torch.zeros(shape, dtype=dtype)

    one, byte, bf16 = torch.ones(1), torch.uint8, torch.bfloat16
    with rig.configured(sm=sm):
        arguments = {
            "nvfp4_gemm": [zeros(rows, k // 2, dtype=byte) for rows in (1, n)]
            + [zeros(512, dtype=byte), zeros(512, dtype=byte), one, bf16],
            "cublas_scaled_mm": [zeros(1, k), zeros(n, k).t(), one, one, None, bf16],
            "fp8_rowwise_gemm": [zeros(1, k), zeros(n, k), one, torch.ones(n), bf16],
            "fp8_block_scaling_gemm": [zeros(1, k), zeros(n, k), one[None], one[None]],
            "cublas_mm": [zeros(1, k, dtype=bf16), torch.zeros(n, k).t(), None, None],
        }
        getattr(torch.ops.trtllm, name)(*arguments[name])


@pytest.mark.parametrize(
    ("name", "n", "k", "sm", "message"),
    [
        ("nvfp4_gemm", 48, 64, 120, "N must be a multiple of 32"),
        ("nvfp4_gemm", 64, 48, 120, "K must be a multiple of 32"),
        ("nvfp4_gemm", 64, 64, 90, "no kernel for SM90"),
        ("cublas_scaled_mm", 12, 64, 120, "N must be a multiple of 16"),
        ("cublas_scaled_mm", 16, 64, 86, "no kernel for SM86"),
        ("fp8_rowwise_gemm", 16, 64, 100, "no kernel for SM100"),
        ("fp8_block_scaling_gemm", 128, 128, 120, "no kernel for SM120"),
        ("fp8_block_scaling_gemm", 128, 64, 89, "K must be a multiple of 128"),
        ("cublas_mm", 16, 64, 120, "weight must be"),
    ],
)
def test_kernel_limits(host, name, n, k, sm, message):
    with pytest.raises(RemoteError) as caught:
        host.call(call_op, name, n, k, sm)
    assert caught.value.type_name == "KernelLimitError"
    assert message in caught.value.message


def describe_gpu(**machine):
    from tensorrt_llm._utils import get_sm_version

    with rig.configured(**machine):
        print("SM", get_sm_version())
        return torch.cuda.mem_get_info()[1]


def test_settings_reach_the_host_and_its_output_comes_back(host):
    assert host.call(describe_gpu, sm=89, gpu_bytes=123) == 123
    assert host.output == "SM 89\n"
    assert host.call(describe_gpu) == 32 << 30
    assert host.output == "SM 120\n"


def greedy_by_transformers(folder, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(folder, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def generate(folder, *requests):
    from tensorrt_llm import LLM, SamplingParams

    options = {"max_batch_size": 4, "max_num_tokens": 32, "enable_chunked_prefill": True}
    with LLM(str(folder), kv_cache_config={"enable_block_reuse": False}, **options) as llm:
        outputs = [llm.generate(TOKENS, SamplingParams(**params)).outputs[0] for params in requests]
    return [(output.token_ids, output.finish_reason) for output in outputs]


def test_generate_stops_as_asked(host, llama):
    tokens = greedy_by_transformers(llama, TOKENS, 4)
    stop = tokens.index(tokens[-1])
    requests = {"max_tokens": 4}, {"end_id": tokens[-1]}, {"stop_token_ids": tokens[-1:]}
    expected = [(tokens, "length"), (tokens[: stop + 1], "stop"), (tokens[:stop], "stop")]
    assert host.call(generate, llama, *requests) == expected


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return response.read().decode()


@pytest.mark.slow
def test_trtllm_serve_answers_as_transformers_does(tree, llama):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(llama)
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = tokenizer.decode(greedy_by_transformers(llama, tokenizer.encode(prompt), 5))
    common = {"model": "any", "max_tokens": 5, "temperature": 0}

    with Server(tree, llama, **unaided(tree)) as server:
        completion = post(f"{server.url}/v1/completions", prompt=prompt, **common)
        chat = post(f"{server.url}/v1/chat/completions", messages=messages, **common)
        stream = post(f"{server.url}/v1/chat/completions", messages=messages, stream=True, **common)

    assert json.loads(completion)["choices"][0]["text"] == expected
    assert json.loads(chat)["choices"][0]["message"]["content"] == expected
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == expected
    assert "Application startup complete" in server.log
