"""What a host with its own Qwen3.5 takes, as read from its source, and the command for what it doesn't."""

import logging
import shlex
import sys
import types
from dataclasses import replace

import pytest
import torch

from tests.cli.conftest import cli
from tests.convert.helpers import contents, convert, drop, largest_error, logits_of, read, rename
from tests.fixtures import NAMES, SHARED_NAMES, edited, expected, made, read_tensors, relative_error, shared
from tests.formats.checkpoints import OTHERS, other
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.engines.native.checks.acceptance import acceptance
from trtllm_qwen35.engines.registration import register_pytorch
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.hosts.capabilities import capabilities_of
from trtllm_qwen35.hosts.gpus import parse_gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.hosts.releases import Release
from trtllm_qwen35.planning.target import Target

__all__ = ["cli"]
DTYPE_DOUBT = "may reject or misread this checkpoint: it reads the dtype only beside"


def find(name):
    return other(name) if name in OTHERS else made(name)


def findings(folder, candidate, gpu=None, **options):
    release = Release.parse(f"1.3.0rc{candidate}")
    target = Target(
        Backend.PYTORCH, gpu and parse_gpu(gpu), Options(**options), host=capabilities_of(release)
    )
    return list(acceptance(make_plan(open_checkpoint(folder), target)))


@pytest.mark.parametrize(
    ("name", "candidate", "cause"),
    [
        ("dense-vlm-bf16", 15, DTYPE_DOUBT),
        ("dense-vlm-bf16", 14, "saved by Transformers 5"),
        ("dense-vlm-bf16", 13, "does not load dense models"),
        ("dense-vlm-nvfp4-mlp", 15, None),
        ("dense-vlm-nvfp4-kv", 29, "in_proj_qkvz: the host does not load these as NVFP4"),
        ("dense-text-fp8", 28, "in_proj_qkvz: the host does not load these as FP8 before 1.3.0rc29"),
        ("dense-text-fp8", 29, None),
        ("dense-vlm-recipe", 20, "W4A16_NVFP4 before 1.3.0rc21"),
        ("dense-vlm-recipe", 21, None),
        ("moe-vlm-recipe", 21, None),
        ("dense-vlm-mixed", 25, "would reject"),
        ("dense-vlm-mixed", 26, None),
        ("dense-vlm-nvfp4-mlp-wo", 29, "groups of 16"),
        ("dense-text-fp8-block", 18, "ModelOpt's block scales"),
        ("dense-text-fp8-block", 19, None),
        ("moe-vlm-qwen_fp8", 19, DTYPE_DOUBT),
        ("dense-vlm-ct_fp8_dynamic", 25, None),
        ("dense-vlm-ct_mixed", 25, "NVFP4 in a mixed-precision checkpoint before 1.3.0rc26"),
        ("dense-vlm-awq", 29, "as INT4"),
    ],
)
def test_what_each_release_takes(name, candidate, cause):
    found = findings(find(name), candidate)
    assert [cause in finding.message for finding in found] == [True] * bool(cause), found


def untie_inside(config):
    text = {
        key: config.pop(key) for key in list(config) if key not in ("architectures", "quantization_config")
    }
    config.update(text_config=text | {"tie_word_embeddings": False}, tie_word_embeddings=True)
    config.update(architectures=["Qwen3_5ForConditionalGeneration"])


def exclude(*names):
    return lambda quant: quant["quantization"].update(exclude_modules=list(names))


PROJECTIONS = ("*in_proj*", "*out_proj", "*self_attn*")


@pytest.mark.parametrize(
    ("name", "edits", "candidate", "cause"),
    [
        ("dense-vlm-bf16", {"tensors": rename("model.", "model.language_model.")}, 22, "named like"),
        (
            "dense-vlm-bf16",
            {"tensors": rename("model.visual", "model.language_model.visual")},
            22,
            "named like",
        ),
        ("dense-vlm-bf16", {"tensors": drop("visual.")}, 22, "the checkpoint has none"),
        ("dense-vlm-bf16", {"tensors": drop("visual.merger")}, 22, "some of it is missing"),
        (
            "dense-vlm-bf16",
            {"config": lambda c: c.update(architectures=["Qwen3_5ForCausalLM"])},
            22,
            "text_config",
        ),
        (
            "dense-vlm-bf16",
            {"config": lambda c: c["text_config"].update(tie_word_embeddings=True)},
            22,
            "would tie",
        ),
        ("dense-text-nvfp4-tied", {"config": untie_inside}, 20, "would look for an lm_head"),
        ("dense-vlm-nvfp4-mlp", {"quant": exclude("lm_head")}, 22, "is unquantized, not NVFP4"),
        ("dense-vlm-nvfp4-mlp", {"quant": exclude(*PROJECTIONS)}, 15, "conv1d"),
        (
            "dense-vlm-nvfp4-mlp",
            {"tensors": lambda t: t["model.language_model.layers.1.mlp.up_proj.weight_scale_2"].mul_(2)},
            22,
            "scales to be equal",
        ),
    ],
)
def test_the_command_in_the_fix_makes_a_checkpoint_that_is_taken(
    cli, tmp_path, monkeypatch, name, edits, candidate, cause
):
    source = edited(made(name), tmp_path / "my model", **edits)
    monkeypatch.chdir(source)
    (finding,) = findings(source, candidate, "b200")
    assert finding.code == "needs-convert" and cause in finding.message
    program, *words = shlex.split(finding.fix)
    assert program == "trtllm-qwen35" and cli(*words).exit_code == 0
    assert findings(words[2], candidate, "b200") == []
    ids, _ = expected(source)
    assert relative_error(logits_of(words[2], ids), logits_of(source, ids)) < 0.005


def test_options_decide_what_the_host_needs(tmp_path):
    blind = edited(made("dense-vlm-nvfp4-mlp"), tmp_path / "blind", tensors=drop("visual."))
    assert findings(blind, 22, native_vision=False) == findings(blind, 20) == []
    globbed = edited(made("dense-vlm-nvfp4-mlp"), tmp_path / "glob", quant=exclude(*PROJECTIONS, "mtp*"))
    assert findings(globbed, 22) == [] and "MTP" in findings(globbed, 22, speculation="MTP")[0].message
    assert findings(convert(globbed, tmp_path / "out", trtllm="1.3.0rc22"), 22, speculation="MTP") == []


QUICK = (
    "dense-vlm-recipe",
    "moe-text-fp8",
    "dense-text-fp8-block",
    "dense-vlm-ct_mixed",
    "moe-text-ct_nvfp4",
)


@pytest.mark.parametrize(
    ("folder_of", "name"),
    [
        *(
            pytest.param(find, n, id=n, marks=[pytest.mark.slow] * (n not in QUICK))
            for n in (*NAMES, *OTHERS)
        ),
        *(pytest.param(shared, n, id=f"shared-{n}", marks=pytest.mark.slow) for n in SHARED_NAMES),
    ],
)
def test_every_release_takes_what_was_converted_for_it(tmp_path, monkeypatch, folder_of, name):
    monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")  # for the AWQ exports
    source, seen = folder_of(name), []
    ids, logits = expected(source)
    for candidate in (9, 10, 14, 19, 21, 25, 26, 29)[2 * name.startswith("dense") :]:
        for gpu in (None, "h100"):
            target = {"trtllm": f"1.3.0rc{candidate}", "gpu": gpu}
            out = convert(source, tmp_path / f"{candidate}-{gpu}", **target)
            assert findings(out, candidate, gpu, speculation="MTP") == [], target
            assert contents(convert(out, tmp_path / f"again-{candidate}-{gpu}", **target)) == contents(out), (
                target
            )
            if contents(out) not in seen:
                seen.append(contents(out))
                # What is decoded is rounded to BF16, which may change a token's experts.
                assert relative_error(logits_of(out, ids), logits) < (0.03 if "moe" in name else 0.005), (
                    target
                )


def test_compressed_tensors_becomes_modelopt_without_losing_a_bit(tmp_path):
    def fused_scales(tensors):  # as llm-compressor leaves them
        for name in [name for name in tensors if "up_proj" in name]:
            tensors[name] = tensors[name.replace("up_proj", "gate_proj")]

    source = edited(other("dense-vlm-ct_mixed"), tmp_path / "in", tensors=fused_scales)
    out = convert(source, tmp_path / "out", trtllm="1.3.0rc22")
    assert read(out, "hf_quant_config.json")["quantization"]["quant_algo"] == "NVFP4"
    before, after, up = read_tensors(source), read_tensors(out), "model.language_model.layers.0.mlp.up_proj"
    assert torch.equal(after[f"{up}.weight"], before[f"{up}.weight_packed"])
    assert after[f"{up}.weight_scale_2"] == 1 / before[f"{up}.weight_global_scale"]
    assert after[f"{up}.input_scale"] == 1 / before[f"{up}.input_global_scale"]


def test_a_checkpoint_that_is_taken_keeps_every_weight(tmp_path):
    out = convert(made("dense-vlm-recipe"), tmp_path / "out", trtllm="1.3.0rc22", gpu="b200")
    assert largest_error(out, made("dense-vlm-recipe")) < 1e-4
    with pytest.raises(Qwen35Error, match="model-needs-host"):
        convert(made("dense-vlm-recipe"), tmp_path / "early", trtllm="1.3.0rc9")


@pytest.fixture
def native_llm(tmp_path, monkeypatch):
    """A double of a native host: its model file, its version, and an LLM that records its arguments."""

    class BaseLLM:
        def __init__(self, model, **kwargs):
            self.arguments = model, kwargs

        def _prepare_sampling_params(self, sampling_params=None):
            return sampling_params

    (tmp_path / "host/_torch/models").mkdir(parents=True)
    (tmp_path / "host/_torch/models/modeling_qwen3_5.py").touch()
    (tmp_path / "host/version.py").write_text('__version__ = "1.3.0rc22"')
    host = types.SimpleNamespace(__path__=[str(tmp_path / "host")])
    monkeypatch.setitem(sys.modules, "tensorrt_llm", host)
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi.llm", types.SimpleNamespace(BaseLLM=BaseLLM))
    arguments = types.SimpleNamespace(KvCacheConfig=types.SimpleNamespace)
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi.llm_args", arguments)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    register_pytorch()
    return BaseLLM


def test_a_native_host_keeps_a_float32_state_unless_the_user_chose(native_llm):
    def state(**arguments):
        return native_llm(made("dense-vlm-bf16"), **arguments).arguments[1]["kv_cache_config"]

    assert state().mamba_ssm_cache_dtype == "float32"
    assert state(kv_cache_config={"dtype": "auto"}) == {"dtype": "auto", "mamba_ssm_cache_dtype": "float32"}
    assert state(kv_cache_config={"mamba_ssm_cache_dtype": "bfloat16"}) == {
        "mamba_ssm_cache_dtype": "bfloat16"
    }


def test_a_native_host_logs_the_command_and_is_otherwise_left_alone(native_llm, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    assert native_llm(made("dense-vlm-recipe"), backend="pytorch").arguments[0] == made("dense-vlm-recipe")
    native_llm(tmp_path)
    native_llm(made("dense-text-fp8"), backend="_autodeploy")
    assert caplog.messages == []
    assert native_llm(model=str(made("dense-text-fp8"))).arguments[0] == str(made("dense-text-fp8"))
    assert caplog.messages == [str(replace(findings(made("dense-text-fp8"), 22)[0], forceable=False))]
    native_llm(edited(made("dense-vlm-bf16"), tmp_path / "broken", tensors=drop("A_log")))
    assert "tensor-missing" in caplog.messages[-1]


@pytest.mark.parametrize(("mrope", "warned"), [({"mrope_section": [2, 1, 1]}, True), ({}, False)])
def test_yarn_that_a_native_host_drops_is_reported(cli, native_llm, caplog, tmp_path, mrope, warned):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = edited(
        made("dense-vlm-bf16"),
        tmp_path,
        config=lambda config: config["text_config"].update(rope_parameters=rope | mrope),
    )
    native, classic = (cli("check", folder, "--trtllm", release) for release in ("1.3.0rc22", "1.2.1"))
    assert ("yarn-ignored" in native.output and "--max_seq_len 1024" in native.output) is warned
    assert "yarn-ignored" not in classic.output
    native_llm(folder)
    assert ("yarn-ignored" in caplog.text) is warned


def test_a_native_host_is_stopped_from_chunking_into_an_fp8_cache(native_llm, monkeypatch):
    monkeypatch.setattr(
        "trtllm_qwen35.engines.trtllm.runtime.front_end.current_gpu", lambda: parse_gpu("rtx5090")
    )
    folder = made("dense-vlm-recipe")
    assert native_llm(folder).arguments[0] == folder
    view = native_llm(folder, enable_chunked_prefill=True).arguments[0]
    assert open_checkpoint(folder).metadata.kv_cache and not open_checkpoint(view).metadata.kv_cache
    with pytest.raises(Qwen35Error, match="kv-cache-unsupported"):
        native_llm(folder, enable_chunked_prefill=True, kv_cache_config={"dtype": "fp8"})


def test_a_native_hosts_short_logit_bias_is_padded(native_llm, tmp_path):
    def width(folder):
        params = types.SimpleNamespace(embedding_bias=torch.ones(100))
        return len(native_llm(folder)._prepare_sampling_params(params).embedding_bias)

    folder = made("dense-vlm-recipe")
    assert (width(folder), width(tmp_path)) == (open_checkpoint(folder).config.vocab_size, 100)
