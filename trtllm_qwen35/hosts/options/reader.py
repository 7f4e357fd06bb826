"""The one reader of `Options`: from a file and flags, or from a running host's arguments."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from ...changes import remove_option, set_option
from ...findings import Finding, error, warning
from ..capabilities import HostCapabilities
from .arguments import Arguments
from .file import OptionsFile
from .values import DTYPE_BYTES, KV, PLAIN_DRAFTING, SAVE_STATE, SPECULATION, UNSET_BATCH_SIZE, Key, Options

_GRAPHS = "cuda_graph_config"
_BUILD_SIZES = (("max_batch_size",), ("max_num_tokens",), ("max_beam_width",), ("max_seq_len",))
KV_DTYPES = ("auto", "fp8", "nvfp4")
_SUFFIXES = {"": 1, "k": 1 << 10, "m": 1 << 20, "%": 0.01}
_ATTENTION = ("TRTLLM", "FLASHINFER", "VANILLA", "FLASHINFER_STAR_ATTENTION")
_MOE_BACKENDS = ("AUTO", "CUTLASS", "CUTEDSL", "WIDEEP", "TRTLLM", "DEEPGEMM", "VANILLA", "TRITON")
_DECODING_TYPES = (
    *("MTP", "Eagle", "Eagle3", "NGram", "DFlash", SAVE_STATE),
    *("Medusa", "Lookahead", "DraftTarget", "UserProvided", "AUTO"),
)
_CACHE_TRANSFERS = ("cache_transceiver_config", "kv_connector_config")


@dataclass(frozen=True)
class _Type:
    annotation: Any
    expected: str

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def meant(self, value: Any) -> Any:
        """Returns the valid number that `32k`, `4,096`, `90` or `90%` stands for, if there is one."""
        written = re.fullmatch(r"(\d+\.?\d*)([km%]?)", re.sub(r"[,_' ]", "", str(value).lower())[:20])
        if written is None or self.annotation is bool:
            return None
        for divisor in (1, 100):
            with contextlib.suppress(ValidationError):
                return self.adapter.validate_python(float(written[1]) * _SUFFIXES[written[2]] / divisor)
        return None


def _whole_number(least: int) -> _Type:
    return _Type(Annotated[int, Field(ge=least, lt=1 << 31)], f"a whole number, {least} or more")


_COUNT, COUNT_OR_0, _COUNT_OR_UNSET = _whole_number(1), _whole_number(0), _whole_number(-1)
_FRACTION = _Type(Annotated[float, Field(ge=0, le=1)], "a number from 0 to 1")
_BOOLEAN = _Type(bool, "true or false")


def _letters(name: object) -> str:
    letters = re.sub(r"[^a-z0-9]", "", str(name).lower()[:80])
    return {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}.get(letters, letters)


class OptionReader:
    """Reads options. Each method returns None for a value that is unset, or that it has reported as wrong."""

    def __init__(
        self, source: OptionsFile | Arguments, host: HostCapabilities, flags: dict[Key, Any] | None = None
    ) -> None:
        """`flags` has the command line's values, under the keys that the file would use."""
        self.source, self.flags, self.host = source, flags or {}, host
        self.findings: list[Finding] = []

    def get(self, *key: str) -> Any:
        written, flag = self.source.get(*key), self.flags.get(key)
        if written is None or flag is None:
            return flag if written is None else written
        used = flag if self.host.flags_win else written
        if str(written).lower() != str(flag).lower():
            name = ".".join(key)
            message = f"{name} is {written} in the file and {flag} on the command line; the host uses {used}"
            place = self.source.place(*key)
            self.findings.append(warning("option-conflict", message, "set it in one place", place))
        return used

    def report(self, key: Key, value: Any, expected: str, meant: object) -> None:
        """Reports an invalid value. The fix sets it to `meant`, or removes the option if `meant` is None."""
        name = ".".join(key)
        fix = remove_option(name) if meant is None else set_option(name, meant)
        message = f"{name} is {value!r:.80}, and must be {expected}"
        self.findings.append(error("option-invalid", message, fix, self.source.place(*key)))

    def typed(self, kind: _Type, *key: str) -> Any:
        value = self.get(*key)
        if value is None:
            return None
        try:
            parsed = kind.adapter.validate_python(value)
        except ValidationError:
            parsed = None
        if parsed is None or (type(parsed) is int and type(value) is bool):
            self.report(key, value, kind.expected, kind.meant(value))
            return None
        quoted = type(parsed) is int and type(value) is str and key not in self.flags
        if quoted and key in _BUILD_SIZES and not self.host.quoted_sizes:
            self.report(key, value, "a number without quotes", parsed)
        return parsed

    def required(self, kind: _Type, example: object, *key: str) -> Any:
        if self.get(*key) is None:
            name, place = ".".join(key), self.source.place(*key[:-1])
            message = f"{name} is not set"
            self.findings.append(error("option-invalid", message, set_option(name, example), place))
        return self.typed(kind, *key)

    def choice(self, choices: Sequence[str], *key: str, open_ended: bool = False) -> str | None:
        """The host compares `choices` exactly. With `open_ended`, only a near miss is reported."""
        value = self.get(*key)
        if value is None or value in choices:
            return value
        by_letters = {_letters(choice): choice for choice in choices}
        nearest = difflib.get_close_matches(_letters(value), by_letters, 1, 0.85 if open_ended else 0.6)
        if open_ended and not nearest:
            return str(value)
        self.report(key, value, f"one of {', '.join(choices)}", by_letters[nearest[0]] if nearest else None)
        return None

    def name(self, choices: Sequence[str], *key: str) -> str | None:
        """Reads the name of a kernel or a method, of which later releases have more."""
        return self.choice(choices, *key, open_ended=self.host.more_kernels)


def _parallelism(read: OptionReader, world_size: int) -> dict[str, Any]:
    tp_size = max(read.typed(_COUNT, "tensor_parallel_size") or 1, world_size)
    # The host derives the experts' EP size and TP size from each other, and takes -1 for unset.
    ep_size = max(read.typed(_COUNT_OR_UNSET, "moe_expert_parallel_size") or 0, 0)
    expert_tp_size = max(read.typed(_COUNT_OR_UNSET, "moe_tensor_parallel_size") or 0, 0) or tp_size
    if ep_size and tp_size % ep_size:
        message = f"moe_expert_parallel_size {ep_size} does not divide tensor_parallel_size {tp_size}"
        fix = [set_option("moe_expert_parallel_size", tp_size), set_option("tensor_parallel_size", ep_size)]
        read.findings.append(
            error("parallel-size", message, fix, read.source.place("moe_expert_parallel_size"))
        )
    return {
        "tp_size": tp_size,
        "world_size": world_size,
        "pp_size": read.typed(_COUNT, "pipeline_parallel_size"),
        "cp_size": read.typed(_COUNT, "context_parallel_size"),
        "ep_size": ep_size or max(tp_size // expert_tp_size, 1),
        "attention_dp": read.typed(_BOOLEAN, "enable_attention_dp"),
    }


def _snapshot_interval(read: OptionReader) -> int | None:
    policy = (KV, "mamba_state_config")
    interval = read.typed(COUNT_OR_0, *policy, "periodic_snapshot_interval")
    interval = interval or read.typed(_COUNT, KV, "mamba_state_cache_interval")
    offsets = any(read.get(*policy, f"additional_snapshot_offsets_from_{end}") for end in ("start", "end"))
    return interval or (0 if offsets else None)


def _caches(read: OptionReader) -> dict[str, Any]:
    state_types = ("auto", *DTYPE_BYTES, "int8") if read.host.snapshot_policy else ("auto", *DTYPE_BYTES)
    read.typed(_COUNT, KV, "tokens_per_block")
    return {
        "state_dtype": read.choice(state_types, KV, "mamba_ssm_cache_dtype"),
        "kv_dtype": read.choice(KV_DTYPES, KV, "dtype"),
        "block_reuse": read.typed(_BOOLEAN, KV, "enable_block_reuse"),
        "attention_window": bool(read.get(KV, "max_attention_window")),
        "offloads_kv_cache": bool(read.get(KV, "host_cache_size")),
        "pauses_requests": read.get("scheduler_config", "capacity_scheduler_policy") == "MAX_UTILIZATION",
        "memory_fraction": read.typed(_FRACTION, KV, "free_gpu_memory_fraction"),
        "snapshot_interval": _snapshot_interval(read),
    }


def _classic_draft_tokens(read: OptionReader, kind: str) -> int | None:
    """Reads the draft length. A missing count is reported, since the host would fail a bare assertion."""
    if kind == "NGram":
        read.required(_COUNT, 3, SPECULATION, "max_matching_ngram_size")
    if kind in ("NGram", "Eagle", "Eagle3"):
        return read.required(_COUNT, 3, SPECULATION, "max_draft_len")
    asked = read.typed(COUNT_OR_0, SPECULATION, "max_draft_len")
    if kind != "MTP":
        return asked
    tokens = read.typed(_COUNT, SPECULATION, "num_nextn_predict_layers") or 1
    if asked and asked != tokens:
        message = f"for MTP this host ignores max_draft_len, and drafts {tokens} a step"
        place = read.source.place(SPECULATION, "max_draft_len")
        read.findings.append(warning("option-conflict", message, f"num_nextn_predict_layers: {asked}", place))
    return tokens


def _speculation(read: OptionReader) -> dict[str, Any]:
    if read.get(SPECULATION) is None:
        return {}
    read.required(_Type(Any, ""), "MTP", SPECULATION, "decoding_type")
    kind = read.name(_DECODING_TYPES, SPECULATION, "decoding_type")
    if kind is None:
        return {}
    if read.host.release and not read.host.one_draft_length:
        tokens = _classic_draft_tokens(read, kind)
    else:
        tokens = read.typed(COUNT_OR_0, SPECULATION, "max_draft_len")
        tokens = tokens or read.typed(_COUNT, SPECULATION, "num_nextn_predict_layers")
    layers = read.get(SPECULATION, "eagle3_layers_to_capture")
    listed = isinstance(layers, list | set | tuple) and all(type(layer) is int for layer in layers)
    draft = read.get(SPECULATION, "speculative_model") or read.get(SPECULATION, "speculative_model_dir")
    return {
        "speculation": kind,
        "draft_tokens": tokens or 1,
        "draft_model": str(draft) if draft else None,
        "draft_variants": tuple(
            key for key, plain in PLAIN_DRAFTING.items() if read.get(SPECULATION, key) not in (None, plain)
        ),
        "captured_layers": tuple(layers) if listed else None,
    }


def _graph_sizes(read: OptionReader) -> None:
    """Checks that `batch_sizes` and `max_batch_size` agree, if the CUDA graph config has both.

    The host takes both only if the list is the one that it would make, which ends in `max_batch_size`.
    """
    sizes = read.typed(_Type(list[PositiveInt], "a list of whole numbers"), _GRAPHS, "batch_sizes")
    largest = read.typed(COUNT_OR_0, _GRAPHS, "max_batch_size")
    if sizes and largest and (max(sizes) != largest or not {1, 2, 4} & set(range(largest + 1)) <= set(sizes)):
        read.report((_GRAPHS, "max_batch_size"), largest, "left out beside batch_sizes", None)


def _dtype(read: OptionReader) -> str | None:
    if overridden := read.get("model_kwargs", "dtype") or read.get("model_kwargs", "torch_dtype"):
        return str(overridden).removeprefix("torch.")
    return read.choice(("auto", *DTYPE_BYTES), "dtype")


def read_common_options(
    read: OptionReader,
    *,
    attention: Sequence[str] = _ATTENTION,
    world_size: int = 1,
    keeps_default_batch: bool = False,
) -> Options:
    batch = read.typed(_COUNT, "max_batch_size")
    moe_backend = read.name(_MOE_BACKENDS, "moe_config", "backend")
    attn_backend = read.name(attention, "attn_backend")
    read.choice(("xgrammar", "llguidance"), "guided_decoding_backend")
    read.name(("auto", "TorchSampler", "TRTLLMSampler"), "sampler_type")
    # A running host has checked its arguments already, and has filled in both graph options.
    if not isinstance(read.source, Arguments):
        _graph_sizes(read)
    values = {
        **_parallelism(read, world_size),
        **_caches(read),
        **_speculation(read),
        "moe_backend": None if moe_backend == "AUTO" else moe_backend,
        "marlin_linears": read.get("nvfp4_gemm_config", "allowed_backends") == ["marlin"],
        "attn_backend": str(attn_backend).upper() if attn_backend else None,
        "dtype": _dtype(read),
        "max_batch_size": None if batch == UNSET_BATCH_SIZE and not keeps_default_batch else batch,
        "max_num_tokens": read.typed(_COUNT, "max_num_tokens"),
        "max_seq_len": read.typed(_COUNT, "max_seq_len"),
        "chunked_prefill": read.typed(_BOOLEAN, "enable_chunked_prefill"),
        "max_beam_width": read.typed(_COUNT, "max_beam_width"),
        "lora": read.get("lora_config") is not None,
        "cache_transfers": tuple(key for key in _CACHE_TRANSFERS if read.get(key) is not None),
        "torch_compile": read.get("torch_compile_config") is not None,
        "graph_padding": read.typed(_BOOLEAN, "cuda_graph_config", "enable_padding"),
        "native_vision": not read.typed(_BOOLEAN, "disable_mm_encoder"),
    }
    return Options(**{name: value for name, value in values.items() if value is not None})
