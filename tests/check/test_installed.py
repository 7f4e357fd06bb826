"""`check` against what is on the machine."""

import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest

import trtllm_qwen35
from tests.fixtures import made
from trtllm_qwen35.findings import Qwen35Error
from trtllm_qwen35.hosts.capabilities import probe_host
from trtllm_qwen35.hosts.gpus import parse_gpu
from trtllm_qwen35.hosts.installed import installed_gpu

from .fake_nvml import write_nvml
from .support import codes, run_check

CARDS = ("GPU-aa", "NVIDIA GeForce RTX 5090", 120, 32607), ("GPU-bb", "NVIDIA H100 80GB HBM3", 90, 81559)


def install(folder, monkeypatch, *cards):
    write_nvml(folder, *cards)
    monkeypatch.setitem(sys.modules, "pynvml", types.SimpleNamespace(**runpy.run_path(folder / "pynvml.py")))


def test_a_gpu_that_shares_the_systems_memory_has_all_of_it(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, ("GPU-aa", "NVIDIA GB10", 121, None))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert installed_gpu().memory_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100pcie"),
        ("NVIDIA H100 NVL", "h100nvl"),
        ("NVIDIA H200 NVL", "h200"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtxpro6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtxpro6000"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100pcie"),
        ("NVIDIA A100-PCIE-40GB", "a10040gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("Tesla V100-SXM2-16GB", "v10016gb"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
    ],
)
def test_the_names_that_drivers_report(name, short):
    assert parse_gpu(name) == parse_gpu(short) and parse_gpu(name).bandwidth


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 5090 Laptop GPU", "NVIDIA A100-SXM4-80GB MIG 3g.40gb"])
def test_a_card_with_other_memory_is_not_taken_for_its_namesake(name):
    with pytest.raises(Qwen35Error, match="is not known"):
        parse_gpu(name)


@pytest.mark.parametrize(("visible", "sm"), [(None, 120), ("1,0", 90), ("GPU-b", 90), ("", None)])
def test_the_gpu_that_cuda_would_use(tmp_path, monkeypatch, visible, sm):
    install(tmp_path, monkeypatch, *CARDS)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu = installed_gpu()
    assert (gpu and (gpu.sm, gpu.memory_bytes >> 20)) == (sm and (sm, {120: 32607, 90: 81559}[sm]))


@pytest.fixture
def fake_host(tmp_path, monkeypatch):
    package = tmp_path / "tensorrt_llm"
    (package / "llmapi").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('libmpi.so is missing')")
    (package / "version.py").write_text('__version__ = "1.3.0rc20"')
    (package / "llmapi" / "llm_args.py").write_text("max_batch_size: int\nenable_time_travel: bool")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_an_installed_hosts_content_outranks_its_number_and_our_table(fake_host, tmp_path):
    release = probe_host().release
    assert release.name == "1.3.0rc20" and release < release.parse("1.3.0rc9")
    folder = made("dense-vlm-bf16")
    assert "option-unknown" not in str(run_check(folder, "enable_time_travel: true", tmp_path, trtllm=None))
    assert codes(run_check(folder, "disable_mm_encoder: true", tmp_path, trtllm=None)) == {"option-unknown"}


def test_a_host_that_cannot_be_imported(fake_host):
    report = trtllm_qwen35.check()
    assert not report.ok and "libmpi.so is missing" in str(report)


def test_check_imports_neither_torch_nor_the_host(fake_host):
    script = f"""
import sys, trtllm_qwen35
assert trtllm_qwen35.check({str(made("moe-vlm-recipe"))!r}, gpu="b200").ok
print(sorted({{"torch", "transformers", "tensorrt_llm", "numpy"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_hook_is_proved_in_a_child_and_missed_after_pip_target(tmp_path):
    assert trtllm_qwen35.check().figures["hook_active"]
    # As after `pip install --target`: importable, but in no folder whose .pth files are run.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    path = os.pathsep.join([str(Path(trtllm_qwen35.__file__).parents[1]), *filter(None, sys.path)])
    command = [tmp_path / "bin" / "python", "-m", "trtllm_qwen35", "check", "--json", "--strict"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 1
    assert json.loads(done.stdout)["findings"][0]["code"] == "hook-inactive"


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ({}, "the embedded engine"),
        ({"trtllm": "1.2.1"}, "TensorRT-LLM 1.2.1"),
        ({"gpu": "rtx5090"}, "TensorRT-LLM"),
        ({"gpu": "v100"}, "the embedded engine"),
        ({"gpu": "v100", "options": "max_batch_size: 2"}, "llama.cpp"),
    ],
)
def test_without_a_host_check_takes_the_engine_of_serve_unless_a_deployment_is_named(
    tmp_path, settings, engine
):
    report = run_check(made("dense-vlm-bf16"), scratch=tmp_path, **{"gpu": None, "trtllm": None} | settings)
    assert dict(report.summary)["target"].startswith(engine)


def test_check_alone_is_short_without_a_host():
    assert len(str(trtllm_qwen35.check()).splitlines()) <= 12


def test_check_alone_lists_the_patches_beside_a_host(fake_host):
    assert {"adapters", "wrapped"} <= set(dict(trtllm_qwen35.check().summary))
