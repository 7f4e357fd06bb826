import pytest

from tests.fixtures import made
from trtllm_qwen35.hosts.capabilities import UNKNOWN_HOST
from trtllm_qwen35.hosts.options.file import parse_options
from trtllm_qwen35.hosts.options.reader import OptionReader, read_common_options

from .support import NATIVE, codes, finding, run_check


@pytest.fixture
def check_text(tmp_path):
    return lambda options, **settings: run_check(made("dense-vlm-bf16"), options, tmp_path, **settings)


@pytest.mark.parametrize(
    ("options", "code", "line", "words"),
    [
        ("max_seq_len: 8\nmax_bach_size: 4", "option-unknown", 2, "did you mean max_batch_size?"),
        ("tp_size: 2", "option-unknown", 1, "tensor_parallel_size"),
        ("kv_cache_config:\n  enable_block_resue: false", "option-unknown", 2, "enable_block_reuse"),
        ("kv_cache_config:\nenable_block_reuse: false", "option-misplaced", 2, "under `kv_cache_config:`"),
        ("kv_cache_config:\n  dtype: auto\n  max_seq_len: 8", "option-misplaced", 3, "top level"),
        ("compile_backend: torch-opt", "option-misplaced", 1, "AutoDeploy"),
        ("max_batch_size: many", "option-invalid", 1, "whole number"),
        ("kv_cache_config: {free_gpu_memory_fraction: 90}", "option-invalid", 1, "from 0 to 1"),
        ("kv_cache_config: {dtype: FP8}", "option-invalid", 1, "fix: kv_cache_config: {dtype: fp8}"),
        ("kv_cache_config:\n\tdtype: fp8", "options-unreadable", 2, "not tabs"),
        ("---\nmax_seq_len: 8\n---\nmax_batch_size: 2", "options-unreadable", 3, "remove the `---`"),
        ("max_seq_len: 8\n---\n", "options-unreadable", 2, "second YAML document"),
        (
            "max_seq_len: 8\nspeculative_config: {decoding_type: Medusa}",
            "speculation-unsupported",
            2,
            "remove",
        ),
    ],
)
def test_errors_name_the_line_and_the_fix(check_text, options, code, line, words):
    found = finding(check_text(options), code)
    assert found.severity == "error" and found.place.endswith(f"opts.yaml:{line}") and words in str(found)


@pytest.mark.parametrize("trtllm", ["1.2.1", NATIVE])
@pytest.mark.parametrize("key", ["enable_time_travel: true", "disable_mm_encoder: true"])
def test_a_key_that_a_newer_host_may_know_is_no_error(check_text, trtllm, key):
    assert check_text(key, trtllm=trtllm).ok


def test_strict_fails_on_a_warning(check_text):
    assert check_text("{}", strict=True).ok
    assert not check_text("enable_time_travel: true", strict=True).ok


def test_keys_of_autodeploy(check_text):
    assert check_text("compile_backend: torch-opt\nworld_size: 1", backend="_autodeploy", strict=True).ok
    assert codes(check_text("tensor_parallel_size: 2", backend="_autodeploy")) == {"parallel-unsupported"}
    assert codes(check_text("{}", backend="_autodeploy", trtllm=NATIVE)) == {"autodeploy-missing"}


@pytest.mark.parametrize(("trtllm", "warned"), [("1.2.0rc1", True), ("1.2.1", False)])
def test_graph_padding(check_text, trtllm, warned):
    report = check_text("cuda_graph_config: {enable_padding: true}", trtllm=trtllm)
    assert ("graph-padding" in codes(report, "warning")) == warned


def test_long_prompts_need_chunked_prefill(check_text):
    options = "max_seq_len: 4096\nmax_num_tokens: 512\nkv_cache_config: {enable_block_reuse: false}\n"
    assert (
        finding(check_text(options), "prompt-limit").fix
        == "enable_chunked_prefill: true; or max_seq_len: 512"
    )
    assert check_text(options + "enable_chunked_prefill: true", strict=True).ok


@pytest.mark.parametrize(("trtllm", "used"), [("1.2.1", 1), (NATIVE, 2)])
def test_a_flag_against_the_file(check_text, trtllm, used):
    report = check_text("tensor_parallel_size: 1", tp_size=2, trtllm=trtllm)
    assert finding(report, "option-conflict").message.endswith(f"the host uses {used}")
    assert f"on {used} x RTX 5090" in str(report)


def test_a_repeated_section_hides_the_first(check_text):
    report = check_text("kv_cache_config: {dtype: fp8}\nkv_cache_config: {tokens_per_block: 64}")
    assert "line 1" in finding(report, "option-repeated").message


def test_an_empty_file(check_text):
    assert codes(check_text("# nothing yet\n")) == {"options-empty"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "o.yaml").write_bytes("max_batch_size: 7  # é\r\n".encode(encoding))
    report = run_check(made("dense-vlm-bf16"), config=tmp_path / "o.yaml")
    if encoding == "utf-8-sig":
        assert report.figures["memory"]["max_batch_size"] == 7
    else:
        assert finding(report, "options-unreadable").fix == "save it as UTF-8"


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    "options",
    [BOMB, "a: &a [*a]", "a: " + "[" * 5000, "- a list", "a: !!python/name:os.system"],
    ids=range(5),
)
def test_hostile_files_are_refused(check_text, options):
    assert codes(check_text(options)) == {"options-unreadable"}


def test_the_file_may_choose_the_backend(check_text):
    assert check_text("backend: _autodeploy\ncompile_backend: torch-opt").ok


def test_model_kwargs_change_the_plan(check_text):
    assert "tensor-misshapen" in codes(check_text("model_kwargs: {text_config: {intermediate_size: 64}}"))
    assert "float32" in finding(check_text("model_kwargs: {torch_dtype: float32}"), "option-invalid").message


def test_either_size_of_the_experts_division_gives_the_other():
    def ep_size(options):
        file = parse_options(f"tensor_parallel_size: 8\n{options}", "o.yaml")
        return read_common_options(OptionReader(file, UNKNOWN_HOST)).ep_size

    keys = ("", "moe_tensor_parallel_size: 2", "moe_expert_parallel_size: 4", "moe_tensor_parallel_size: -1")
    assert [ep_size(key) for key in keys] == [1, 4, 4, 1]


def test_a_native_hosts_own_autodeploy_model_may_span_gpus(tmp_path):
    assert run_check(
        made("moe-text-nvfp4"), "world_size: 2", tmp_path, backend="_autodeploy", trtllm="1.3.0rc22"
    ).ok


def test_autodeploy_refuses_several_gpus_whatever_the_release():
    report = run_check(made("dense-vlm-bf16"), backend="_autodeploy", tp_size=2, trtllm=None)
    assert codes(report) == {"parallel-unsupported"}


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp noon", '!!int ""'])
def test_a_value_that_does_not_fit_its_tag(check_text, value):
    assert finding(check_text(f"max_seq_len: {value}"), "options-unreadable").fix == "remove the tag"
