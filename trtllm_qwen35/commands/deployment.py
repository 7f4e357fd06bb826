"""A checkpoint and the way it is to be served, taken from arguments and from this machine."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, hub
from ..checkpoint.chat_template import ChatStyle, chat_style, find_template, given_template
from ..checkpoint.checkpoint import read_checkpoint
from ..checkpoint.downloads import broken_tokenizer_files, is_skeleton
from ..checkpoint.files import find_folder, is_hub_id
from ..checkpoint.tokenizer_files import has_tokenizer
from ..checks import check_plan
from ..findings import Finding, Qwen35Error, Severity, note, refusal, warning
from ..hosts import installed, llama_server
from ..hosts.capabilities import capabilities_of, probe_host
from ..hosts.gpus import OLDEST_SM, parse_gpu
from ..hosts.options.file import OptionsFile
from ..hosts.options.keys import check_keys
from ..hosts.options.reader import resolve_options
from ..hosts.options.values import KV, Backend, Key
from ..hosts.releases import Release
from ..hosts.source import host_mentions
from ..planning.parsers import Parsers, check_parsers
from ..planning.plan import Plan, make_plan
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
    "state-too-large": ("max_batch_size",),
}


@dataclass(frozen=True)
class ServingRequest:
    """What the user gave. None stands for whatever is installed."""

    source: str | os.PathLike[str]
    backend: str | None = None
    gpu: str | None = None
    trtllm: str | None = None
    file: OptionsFile = field(default_factory=OptionsFile)
    flags: dict[Key, Any] = field(default_factory=dict)
    """Values from the command line, under the keys that the file would use."""
    parsers: Parsers = field(default_factory=Parsers)
    chat_template: str | None = None


@dataclass(frozen=True)
class Deployment:
    plan: Plan
    style: ChatStyle | None
    findings: tuple[Finding, ...]


def find_target(request: ServingRequest) -> Target:
    """Without options."""
    gpu = parse_gpu(request.gpu) if request.gpu else installed.installed_gpu()
    host = capabilities_of(Release.parse(request.trtllm)) if request.trtllm else probe_host()
    too_old = gpu is not None and gpu.sm < OLDEST_SM
    # The file overrides the flag, except on late hosts.
    named = (request.backend, request.file.get("backend"))
    first, second = named if host.flags_win else reversed(named)
    if request.backend == Backend.LLAMA_CPP.value:  # no host reads the file
        first = request.backend
    name = first or second or (Backend.TRANSFORMERS if too_old else Backend.PYTORCH).value
    if name not in [backend.value for backend in Backend]:
        raise refusal("option-invalid", f"Qwen3.5 does not run on the backend {name!r}", "--backend pytorch")
    return Target(Backend(name), gpu, host=host)


@contextlib.contextmanager
def open_requested(request: ServingRequest) -> Iterator[Checkpoint]:
    """Of a Hub model, only JSON files and headers are read."""
    overrides = request.file.get("model_kwargs")
    overrides = overrides if isinstance(overrides, dict) else None
    if is_hub_id(request.source):
        revision = request.flags.get(("revision",)) or request.file.get("revision")
        with hub.open_headers(str(request.source), revision and str(revision), overrides) as checkpoint:
            yield checkpoint
    else:
        checkpoint = read_checkpoint(find_folder(request.source), overrides)
        if is_skeleton(checkpoint):
            message = (
                "the shards are sparse files with headers and no weights, and can't be served as they are"
            )
            empty = warning("weights-unwritten", message, "finish the download", checkpoint.folder)
            checkpoint = replace(checkpoint, headers_only=True, findings=(*checkpoint.findings, empty))
        yield checkpoint


def _left_out(checkpoint: Checkpoint, target: Target) -> Iterator[Finding]:
    if target.gpu is None:
        yield note(
            "not-checked",
            "no GPU was found, so memory and kernels were not checked",
            "name one: --gpu rtx5090",
        )
    if target.host.release is None and target.on_host:
        message = "TensorRT-LLM is not installed, so its release was not checked; sizes are as on 1.2.1"
        yield note("not-checked", message, "name one: --trtllm 1.2.1")
    if checkpoint.headers_only:
        yield note(
            "not-checked", "only JSON files and headers were read: scales and weights are assumed to be sound"
        )


def _installation(target: Target) -> Iterator[Finding]:
    if target.host.release is None:
        return
    yield from installed.transformers_pair(target.host, installed.installed_transformers())
    if not target.native:
        yield from installed.hook_findings(needed=True)


def read_style(request: ServingRequest, folder: Path) -> tuple[ChatStyle | None, list[Finding]]:
    try:
        template = given_template(request.chat_template) if request.chat_template else find_template(folder)
        if template is None:
            fix = "copy chat_template.jinja from the model that this one was made from"
            return None, [
                warning("template-missing", "there is no chat template, so chat requests fail", fix, folder)
            ]
        return chat_style(template, folder), []
    except Qwen35Error as refused:
        return None, list(refused.findings)


def _tokenizer(request: ServingRequest, folder: Path) -> Iterator[Finding]:
    elsewhere = request.flags.get(("tokenizer",)) or request.file.get("tokenizer")
    if not elsewhere:  # of a model on the Hub, tokenizer.json is not fetched
        found = broken_tokenizer_files(folder, tokenizer=not is_hub_id(request.source))
        yield from (f for f in found if not (request.chat_template and f.code == "template-invalid"))
    if not elsewhere and not has_tokenizer(folder):
        fix = "copy tokenizer.json and tokenizer_config.json from the model that this one was made from"
        yield warning(
            "tokenizer-missing", "the checkpoint has no tokenizer.json, and needs --tokenizer", fix, folder
        )


def assess(request: ServingRequest, checkpoint: Checkpoint, target: Target) -> Deployment:
    file, here = request.file, request.trtllm is None
    options, findings = resolve_options(file, target.host, target.backend, request.flags)
    plan = make_plan(checkpoint, replace(target, options=options))
    style, about_the_template = read_style(request, checkpoint.folder)
    findings += [
        *check_plan(plan, before_start=True),
        *about_the_template,
        *_tokenizer(request, checkpoint.folder),
    ]
    if target.backend is Backend.LLAMA_CPP:
        findings += llama_server.ignored_options(file, request.flags)
        # With --gpu, the question may be about another machine.
        if unusable := llama_server.why_unusable():
            findings.append(
                replace(unusable, severity=Severity.NOTE, forceable=False) if request.gpu else unusable
            )
    if target.on_host:
        mentions = host_mentions if here and target.host.release else None
        findings += [
            *file.findings,
            *check_keys(file, target.host, target.backend, mentions),
            *(_installation(target) if here else ()),
        ]
        # The file overrides a flag, except on late hosts.
        in_file = file.get("reasoning_parser")
        flag_wins = request.parsers.reasoning and target.host.flags_win
        given = (
            replace(request.parsers, reasoning=str(in_file)) if in_file and not flag_wins else request.parsers
        )
        findings += check_parsers(style, given, target.host) if style else ()
    findings += _left_out(checkpoint, target)
    placed = (replace(f, place=f.place or file.place(*_KEYS.get(f.code, ()))) for f in findings)
    if is_hub_id(request.source):
        placed = (finding.moved(str(checkpoint.folder), str(request.source)) for finding in placed)
    return Deployment(plan, style, tuple(placed))
