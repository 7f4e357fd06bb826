"""What `check` and `recipe` say, against the real host."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.check.support import recipe_text, run_check
from tests.fixtures import made
from tests.host import releases
from tests.host.rig.process import environment
from tests.host.scenarios import loaded
from tests.host.speculation import references
from trtllm_qwen35.engines.requests import ServingRequest
from trtllm_qwen35.engines.trtllm.known_keys import keys_of
from trtllm_qwen35.hosts.capabilities import capabilities_of, probe_host
from trtllm_qwen35.hosts.options.values import Backend
from trtllm_qwen35.hosts.releases import Release

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def _held(folder, **options):
    with loaded(folder, dtype="auto", **options) as engine:
        factors = [buffer for name, buffer in engine.model.named_buffers() if name.endswith("output_factors")]
        # The host and Humming add a few scalars to each quantized linear and expert, and Humming its locks.
        scalars = ("input_scale", "alpha", "kv_scales", "_dequant", "_quant", "weight_scale_2", "locks")
        tensors = [p for name, p in engine.model.named_parameters() if p.dim() and not name.endswith(scalars)]
        by_address = {t.data_ptr(): t.nbytes for t in tensors + factors}  # tied weights count once
        return sum(by_address.values()), sum(t.nbytes for t in engine.states()) // 4


@pytest.mark.parametrize(
    ("name", "sm", "w4a4"),
    [
        ("dense-vlm-bf16", 120, "0"),
        ("dense-vlm-recipe", 120, "0"),
        ("dense-vlm-recipe", 120, "1"),
        ("dense-text-nvfp4-tied", 120, "0"),
        ("dense-text-fp8-channel", 120, "0"),
        ("dense-text-fp8-block", 90, "0"),
        ("moe-text-nvfp4", 120, "0"),
        ("moe-text-nvfp4", 90, "0"),
        ("moe-text-fp8", 120, "0"),
    ],
)
def test_the_estimate_is_what_the_hosts_model_holds(host, monkeypatch, name, sm, w4a4):
    monkeypatch.setenv("TRTLLM_QWEN35_W4A4", w4a4)
    memory = run_check(made(name), gpu=f"sm{sm}:32GiB").figures["memory"]
    held = host.call(_held, made(name), env={"TRTLLM_QWEN35_W4A4": w4a4}, rig={"sm": sm})
    assert (memory["weights"], memory["state_per_sequence"]) == held


class _Accepted(Exception):
    pass


def _arguments(folder, file, backend, hub_cache):
    """What the real command line and argument classes make of a file, just before a worker would start."""
    from tensorrt_llm.commands.serve import serve
    from tensorrt_llm.executor import GenerationExecutor
    from tensorrt_llm.llmapi import TorchLlmArgs

    def stop(*_, llm_args, **__):
        raise _Accepted(llm_args.max_batch_size, llm_args.max_seq_len)

    def arguments_only(**given):
        stop(llm_args=TorchLlmArgs(**given))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(GenerationExecutor, "create", stop))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(hub_cache)))
        if "tensor_parallel_size: 4" in file.read_text():  # more ranks than the small model has heads
            stack.enter_context(mock.patch("tensorrt_llm.commands.serve.PyTorchLLM", arguments_only))
        accepted = stack.enter_context(pytest.raises(_Accepted))
        serve.main(
            [str(folder), "--backend", backend, "--extra_llm_api_options", str(file)], standalone_mode=False
        )
    return accepted.value.args


def _assert_accepted(host, folder, file, backend, hub_cache):
    import yaml

    options = yaml.safe_load(file.read_text())
    assert host.call(_arguments, folder, file, backend, hub_cache) == (
        options["max_batch_size"],
        options["max_seq_len"],
    )


@pytest.mark.parametrize(
    "file", [file for file in CONFIGS if "latest" not in file.name], ids=lambda file: file.stem
)
def test_shipped_configs_are_accepted(host, file, tmp_path):
    repository, commit = tmp_path / "models--OWNER--DRAFT", "0" * 40
    shutil.copytree(references.eagle3_draft()[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    backend = "_autodeploy" if "autodeploy" in file.name else "pytorch"
    _assert_accepted(host, made("dense-vlm-nvfp4-mlp"), file, backend, hub_cache=tmp_path)


@pytest.mark.parametrize("backend", ["pytorch", "_autodeploy"])
@pytest.mark.parametrize("trtllm", ["1.2.0rc1", "1.2.1", "1.3.0rc6"])
def test_recipes_for_classic_hosts_are_accepted(host, tmp_path, trtllm, backend):
    folder = made("moe-text-nvfp4")
    (tmp_path / "opts.yaml").write_text(recipe_text(ServingRequest(folder, backend, "rtx5090", trtllm)))
    _assert_accepted(host, folder, tmp_path / "opts.yaml", backend, hub_cache=tmp_path)


def test_probing_a_tree_gives_its_row_of_the_release_table(host, tree):
    assert host.call(probe_host) == capabilities_of(Release.parse(tree.name))


def _fields():
    from tensorrt_llm._torch.auto_deploy.llm_args import LlmArgs
    from tensorrt_llm.llmapi import CudaGraphConfig, KvCacheConfig, MoeConfig, TorchLlmArgs

    classes = {
        "": TorchLlmArgs,
        "kv_cache_config": KvCacheConfig,
        "cuda_graph_config": CudaGraphConfig,
        "moe_config": MoeConfig,
    }
    return {section: set(cls.model_fields) for section, cls in classes.items()}, set(LlmArgs.model_fields)


def test_every_key_of_the_host_is_known(host):
    sections, autodeploy = host.call(_fields)
    for section, fields in sections.items():
        assert fields <= keys_of(section, Backend.PYTORCH, native=False)
    assert autodeploy <= keys_of("", Backend.AUTODEPLOY, native=False)


@pytest.mark.slow
def test_check_without_a_checkpoint_reports_the_adapters_in_force(tree, tmp_path):
    # The rig goes in only where the host will be imported: in check's child.
    start = (
        "import sys\nif 'trtllm_qwen35.commands.check.environment' in sys.orig_argv:\n    "
        f"from tests.host import rig; rig.install({str(tree)!r})"
    )
    (tmp_path / "sitecustomize.py").write_text(start)
    variables = environment(env={"PYTHONPATH": f"{tmp_path}:{tree}"})
    command = [sys.executable, "-m", "trtllm_qwen35", "check", "--json"]
    report = json.loads(subprocess.run(command, env=variables, capture_output=True, text=True).stdout)
    assert report["ok"] and report["trtllm"] == tree.name, report
    states = {row["name"]: row["state"] for row in report["adapters"]}
    assert states["model types"] == ("adapted" if releases.has_own_qwen3_next_config(tree) else "not needed")
    assert states["AutoModelForVision2Seq"] == "not needed"
