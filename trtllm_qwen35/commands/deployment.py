"""A checkpoint and the way it is to be served, taken from arguments and from this machine."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..checkpoint import Checkpoint, hub
from ..checkpoint.chat_template import ChatStyle, chat_style, find_template, given_template
from ..checkpoint.checkpoint import read_checkpoint
from ..checkpoint.downloads import broken_tokenizer_files, is_skeleton
from ..checkpoint.files import find_folder, is_hub_id
from ..checkpoint.tokenizer_files import has_tokenizer
from ..checks import check_plan
from ..engines.base import Deployment
from ..engines.requests import ServingRequest
from ..engines.selection import choose_backend, select_engine
from ..findings import Finding, Qwen35Error, note, warning
from ..hosts import installed
from ..hosts.capabilities import capabilities_of, probe_host
from ..hosts.gpus import parse_gpu
from ..hosts.options.reader import OptionReader
from ..hosts.options.values import KV, Key
from ..hosts.releases import Release
from ..planning.planner import plan_on
from ..planning.target import Target

# The key that a finding is about, so that it can point at that key's line.
_KEYS: dict[str, Key] = {
    "beam-search-unsupported": ("max_beam_width",),
    "block-reuse": (KV, "enable_block_reuse"),
    "chunked-prefill": ("enable_chunked_prefill",),
    "compile-unsupported": ("torch_compile_config",),
    "context-too-long": ("max_seq_len",),
    "disaggregation-unsupported": ("cache_transceiver_config",),
    "draft-invalid": ("speculative_config",),
    "graph-padding": ("cuda_graph_config", "enable_padding"),
    "kv-cache-unsupported": (KV, "dtype"),
    "lora-unsupported": ("lora_config",),
    "memory-headroom": (KV, "free_gpu_memory_fraction"),
    "parallel-blocks": ("tensor_parallel_size",),
    "parallel-size": ("tensor_parallel_size",),
    "prompt-limit": ("max_num_tokens",),
    "reasoning-parser": ("reasoning_parser",),
    "speculation-unsupported": ("speculative_config",),
    "step-too-large": ("max_num_tokens",),
    "state-too-large": ("max_batch_size",),
}


def find_target(request: ServingRequest) -> Target:
    """Resolves the GPU, the host and the backend. The options are read later, by the engine."""
    gpu = parse_gpu(request.gpu) if request.gpu else installed.installed_gpu()
    host = capabilities_of(Release.parse(request.trtllm)) if request.trtllm else probe_host()
    return Target(choose_backend(request, gpu, host), gpu, host=host)


@contextlib.contextmanager
def open_requested(request: ServingRequest) -> Iterator[Checkpoint]:
    """Opens the requested checkpoint. For a Hub model, only JSON files and headers are read."""
    overrides = request.file.get("model_kwargs")
    overrides = overrides if isinstance(overrides, dict) else None
    if is_hub_id(request.source):
        revision = request.get("revision")
        with hub.open_headers(str(request.source), revision and str(revision), overrides) as checkpoint:
            yield checkpoint
    else:
        checkpoint = read_checkpoint(find_folder(request.source), overrides)
        if is_skeleton(checkpoint):
            message = "the shards are sparse files with headers and no weights, and can't be served"
            empty = warning("weights-unwritten", message, "finish the download", checkpoint.folder)
            checkpoint = replace(checkpoint, headers_only=True, findings=(*checkpoint.findings, empty))
        yield checkpoint


def _left_out(checkpoint: Checkpoint, target: Target) -> Iterator[Finding]:
    if target.gpu is None:
        message = "no GPU was found, so memory and kernels were not checked"
        yield note("not-checked", message, "name one: --gpu rtx5090")
    if checkpoint.headers_only:
        message = "only JSON files and headers were read: scales and weights are assumed to be sound"
        yield note("not-checked", message)


def read_style(request: ServingRequest, folder: Path) -> tuple[ChatStyle | None, list[Finding]]:
    try:
        template = given_template(request.chat_template) if request.chat_template else find_template(folder)
        if template is None:
            fix = "copy chat_template.jinja from the model that this one was made from"
            message = "there is no chat template, so chat requests fail"
            return None, [warning("template-missing", message, fix, folder)]
        return chat_style(template, folder), []
    except Qwen35Error as refused:
        return None, list(refused.findings)


def _tokenizer(request: ServingRequest, folder: Path) -> Iterator[Finding]:
    elsewhere = request.get("tokenizer")
    if not elsewhere:  # For a model on the Hub, tokenizer.json is not fetched.
        found = broken_tokenizer_files(folder, tokenizer=not is_hub_id(request.source))
        yield from (f for f in found if not (request.chat_template and f.code == "template-invalid"))
    if not elsewhere and not has_tokenizer(folder):
        fix = "copy tokenizer.json and tokenizer_config.json from the model that this one was made from"
        message = "the checkpoint has no tokenizer.json, and needs --tokenizer"
        yield warning("tokenizer-missing", message, fix, folder)


def assess(request: ServingRequest, checkpoint: Checkpoint, target: Target) -> Deployment:
    """Plans and checks a deployment. It starts no process, and leaves the installation unchecked."""
    engine, read = select_engine(target, checkpoint), OptionReader(request.file, target.host, request.flags)
    plan = plan_on(engine, checkpoint, replace(target, options=engine.read_options(read)))
    style, about_the_template = read_style(request, checkpoint.folder)
    findings = [
        *read.findings,
        *check_plan(plan, before_start=True),
        *about_the_template,
        *_tokenizer(request, checkpoint.folder),
        *engine.check_request(request, target, style),
        *_left_out(checkpoint, target),
    ]
    placed = (replace(f, place=f.place or request.file.place(*_KEYS.get(f.code, ()))) for f in findings)
    if is_hub_id(request.source):
        placed = (finding.moved(str(checkpoint.folder), str(request.source)) for finding in placed)
    return Deployment(request, engine, plan, style, tuple(placed))
