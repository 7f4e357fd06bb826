"""Release numbers, and probing a host whose files say more than its number."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.hosts.capabilities import UNKNOWN_HOST, capabilities_of, probe_host
from trtllm_qwen35.hosts.releases import Release


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("v1.3.0rc6", "1.3.0rc6"),
        ("1.3.0.RC6", "1.3.0rc6"),
        (" 1.3.0rc9.dev0 ", "1.3.0rc9"),
        ("1.3.0rc6.post1", "1.3.0rc6"),
        ("1.2.1+cu130", "1.2.1"),
        ("1.2", "1.2.0"),
    ],
)
def test_a_build_counts_as_the_release_that_it_names(name, same):
    assert Release.parse(name) == Release.parse(same)


def test_candidates_come_before_their_release_in_order():
    names = ["1.2.0rc1", "1.2.0", "1.2.1", "1.3.0rc9", "1.3.0rc10", "1.3.0"]
    assert all(Release.parse(a) < Release.parse(b) for a, b in itertools.pairwise(names))


@pytest.mark.parametrize("name", ["", "newest", "1", "1.x"])
def test_no_release(name):
    with pytest.raises(Qwen35Error, match="option-invalid"):
        Release.parse(name)


@pytest.fixture
def host_with(tmp_path, monkeypatch):
    def install(version, files):
        for path, text in {"version.py": f'__version__ = "{version}"', **files}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(__path__=[str(tmp_path)]))
        return probe_host()

    return install


def test_no_host_is_planned_as_1_2_1():
    assert probe_host() is UNKNOWN_HOST and UNKNOWN_HOST.release is None
    assert replace(capabilities_of(Release.parse("1.2.1")), release=None) == UNKNOWN_HOST


def test_files_outrank_the_table_which_fills_in_the_rest(host_with):
    host = host_with("1.2.1", {"commands/serve.py": '@click.option("--tool_parser")'})
    assert host.tool_parsers and not host.chunked_prefill_flag and not host.autodeploy
    assert host.safe_graph_padding and str(host) == "TensorRT-LLM 1.2.1"


@pytest.mark.parametrize(("gates", "float32"), [("g, beta", False), ("a, b,\n A_log, dt_bias", True)])
def test_autodeploys_own_gated_delta_op(host_with, gates, float32):
    op = f'@custom_op("auto_deploy::torch_gated_delta_rule")\ndef torch_gated_delta_rule(q, k, v, {gates}):'
    host = host_with("1.2.1", {"_torch/auto_deploy/custom_ops/fla/gated.py": op})
    assert host.autodeploy_float32_state == float32


def test_a_build_that_has_the_model_before_it_has_the_number(host_with):
    host = host_with("1.3.0rc8", {"_torch/models/modeling_qwen3_5.py": ""})
    assert host.native and host.release == Release.parse("1.3.0rc9") and str(host.release) == "1.3.0rc8"
