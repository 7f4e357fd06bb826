"""What a TensorRT-LLM can do: by its release number, or by probing the installed source."""

import contextlib
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..findings import Qwen35Error
from .releases import Release, Since
from .source import has_autodeploy, has_file, host_folder, host_source, host_version, is_native

ASSUMED_RELEASE = Release.parse("1.2.1")
LAST_CLASSIC_RELEASE = Release.parse("1.3.0rc8")


def _since(release: str, source: str, earliest: str = "") -> Any:
    return field(metadata={"since": Since.of(release, source, earliest=earliest)})


@dataclass(frozen=True)
class HostCapabilities:
    """A capability is None where neither the release table nor an installed host's files decide it.

    1.2.x left main before 1.3.0rc0, so it need not have what 1.3.0rc3 has. A row that says 1.2.0 was either
    read in 1.2.1's documentation, or is probed where the host is installed.
    """

    release: Release | None
    """With no host installed or named, this is None, and the rest describes `ASSUMED_RELEASE`."""
    qwen3_next: bool = _since("1.2.0rc1", "modeling_qwen3_next.py at 1.2.0rc1")
    """The host has the layers that our Qwen3.5 runs on."""
    native: bool = _since("1.3.0rc9", "PR 12242")
    """The host has its own Qwen3.5."""
    safe_graph_padding: bool = _since("1.2.0", "mamba_cache_manager.py at 1.3.0rc3")
    """The padding rows of a CUDA graph leave other requests' recurrent state alone."""
    block_publishing: bool = _since("1.2.0rc1", "resource_manager.py at 1.2.0rc1")
    """We can choose which of a prompt's blocks its KV cache offers to later prompts."""
    awaits_offloading: bool | None = _since("1.3.0rc3", "resource_manager.py at 1.3.0rc3", earliest="1.2.0")
    """A step waits for the blocks that come back from the CPU's memory."""
    pauses_after_sampling: bool | None = _since("1.3.0rc3", "py_executor.py at 1.3.0rc3", earliest="1.2.0")
    """With overlapped steps, it pauses a request only once that has its latest token."""
    quoted_sizes: bool | None = _since("1.3.0rc3", "commands/serve.py at 1.3.0rc3", earliest="1.2.0")
    """It converts `max_batch_size: "4"` and the like to numbers."""
    eagle3_name: bool | None = _since("1.3.0rc3", "llmapi/llm_args.py at 1.2.1", earliest="1.3.0rc0")
    """It takes `decoding_type: Eagle3`, as well as `Eagle`."""
    model_kwargs: bool | None = _since("1.3.0rc3", "llmapi/llm_args.py at 1.2.1", earliest="1.3.0rc0")
    """Its PyTorch backend has the `model_kwargs` option."""
    chunked_prefill_flag: bool = _since("1.2.0", "commands/serve.py at 1.3.0rc3")
    tool_parsers: bool = _since("1.2.0", "commands/serve.py at 1.3.0rc3")
    qwen3_parser: bool = _since("1.2.0", "llmapi/reasoning_parser.py at 1.3.0rc3")
    qwen3_5_parser: bool = _since("1.3.0rc18", "PR 14659")
    nano_v3_parser: bool = _since("1.2.0", "llmapi/reasoning_parser.py at 1.3.0rc3")
    flags_win: bool = _since("1.3.0rc18", "PR 14812")
    """Command-line flags override the options file."""
    transformers_5: bool = _since("1.3.0rc15", "PR 12829, PR 13994")
    autodeploy: bool = _since("0.0", "_torch/auto_deploy/llm.py at 1.2.0rc1")
    autodeploy_chunked_prefill: bool = _since("1.2.0", "ad_executor.py at 1.3.0rc3")
    autodeploy_float32_state: bool = _since("1.3.0rc8", "PR 11581")
    """AutoDeploy has a gated-delta op that keeps a float32 state, which we then use."""
    autodeploy_moe: bool = _since("1.3.0rc9", "PR 11394, PR 12114")
    """AutoDeploy has a working Qwen3.5 MoE model of its own."""
    one_draft_length: bool = _since("1.3.0rc9", "assumed with PR 12242")
    """`max_draft_len` sets the length of every kind of draft, MTP's too."""
    more_kernels: bool = _since("1.3.0rc9", "assumed with PR 12242")
    """Its options may name kernels and methods that we have not read of."""
    mtp: bool = _since("1.3.0rc16", "PR 12646")
    vision: bool = _since("1.3.0rc21", "PR 14599, PR 15249")
    state_snapshots: bool = _since("1.3.0rc14", "PR 12185")
    """Prefixes can be reused, from snapshots of the recurrent state."""
    snapshot_policy: bool | None = _since("1.3.0rc24", "PR 16598", earliest="1.3.0rc23")
    """There are no snapshots without `mamba_state_config`."""
    chunked_state: bool | None = _since("1.3.0rc14", "PR 12791, PR 12185", earliest="1.3.0rc11")
    """Its own Qwen3.5 carries the state across chunks. The fault outlived the first pull request."""
    plain_rope: bool | None = _since("1.3.0rc25", "modeling_qwen3_5.py before PR 17293", earliest="1.3.0rc9")
    """It takes `rope_type: default` from a config without mRoPE."""
    dflash: bool | None = _since("1.3.0rc16", "PR 13782, PR 15132", earliest="1.3.0rc15")
    eagle3: bool | None = _since("1.3.0rc19", "PR 12353", earliest="1.3.0rc18")
    """Its EAGLE3 worker restores the recurrent state after a rejected draft."""
    eagle3_without_attention_dp: bool | None = _since(
        "1.3.0rc29", "issue 18449, PR 19018", earliest="1.3.0rc27"
    )
    state_replay: bool | None = _since("1.3.0rc25", "PR 16464, PR 16768", earliest="1.3.0rc24")
    """It undoes a draft by replaying the accepted tokens, and so keeps no state for each drafted one."""
    marlin_on_hopper: bool | None = _since("1.3.0rc21", "PR 13476", earliest="1.3.0rc20")
    marlin_on_ada: bool | None = _since("1.3.0rc25", "PR 16749", earliest="1.3.0rc24")
    marlin_for_moe: bool | None = _since("1.3.0rc25", "PR 17293", earliest="1.3.0rc24")
    """It chooses Marlin itself for a MoE model in NVFP4."""
    weight_only_nvfp4: bool | None = _since("1.3.0rc25", "PR 16511", earliest="1.3.0rc24")
    """It has kernels for NVFP4 with 16-bit activations."""
    nvfp4_head_on_sm120: bool | None = _since("1.3.0rc26", "PR 17976", earliest="1.3.0rc25")
    penalties: bool | None = _since("1.3.0rc24", "PR 16485, PR 16590")
    """Its default sampler applies the three penalties and `min_p`."""
    penalties_with_drafts: bool | None = _since("1.3.0rc25", "PR 17701")
    grammars_with_drafts: bool | None = _since("1.3.0rc29", "PR 19455", earliest="1.3.0rc28")
    """Grammars work with drafts. On earlier hosts, xgrammar with MTP or EAGLE3 could deadlock the warm-up."""
    generation_config: bool | None = _since("1.3.0rc24", "PR 17213")
    """It has an option to take unset sampling fields from generation_config.json."""

    @property
    def mtp_length_key(self) -> str:
        """The key in `speculative_config` that says how many tokens MTP drafts in a step."""
        return "max_draft_len" if self.one_draft_length else "num_nextn_predict_layers"

    def __str__(self) -> str:
        return f"TensorRT-LLM {self.release}" if self.release else "TensorRT-LLM"


SINCE: dict[str, Since] = {row.name: row.metadata["since"] for row in fields(HostCapabilities)[1:]}
AUTODEPLOY_REMOVED = Since.of("1.3.0rc29", "PR 19028")

# Each capability has the files to search, and the pattern that shows it.
_SIGNS = {
    "safe_graph_padding": (
        "_torch/pyexecutor/mamba_cache_manager.py",
        r"def reorder_state_indices_when_padding_requests\b",
    ),
    "block_publishing": (
        "_torch/pyexecutor/resource_manager.py",
        r"(?s)= KVCacheManagerCpp\(\*\*kwargs\).*impl\.add_sequence\(.*impl\.store_blocks_for_reuse\(",
    ),
    "awaits_offloading": ("_torch/pyexecutor/resource_manager.py", r"impl\.refresh_blocks\("),
    "pauses_after_sampling": (
        "_torch/pyexecutor/py_executor.py",
        r"_terminate_requests\(scheduled_batch\.paused_requests\)",
    ),
    "chunked_prefill_flag": ("commands/serve.py", r"--enable_chunked_prefill\b"),
    "eagle3_name": ("llmapi/llm_args.py", r'"Eagle3":'),
    "model_kwargs": ("llmapi/llm_args.py", r"\n    model_kwargs:"),
    "tool_parsers": ("commands/serve.py", r"--tool_parser\b"),
    "qwen3_parser": ("llmapi/reasoning_parser.py", r'"qwen3"'),
    "nano_v3_parser": ("llmapi/reasoning_parser.py", r'"nano-v3"'),
    "qwen3_5_parser": ("llmapi/reasoning_parser.py", r'"qwen3_5"'),
    "autodeploy_chunked_prefill": ("_torch/auto_deploy/shim/ad_executor.py", r"\bContextChunkingPolicy\b"),
    "autodeploy_float32_state": (
        "_torch/auto_deploy/custom_ops/**/*.py",
        r"def torch_gated_delta_rule\([^)]*\bA_log\b",
    ),
}
_MODEL, _ARGUMENTS = "_torch/models/modeling_qwen3_5.py", "llmapi/llm_args.py"
_MIXERS = ("_torch/modules/mamba/gdn_mixer.py", "_torch/models/modeling_qwen3_next.py")
_NATIVE_SIGNS = {
    "chunked_state": (_MIXERS, r"~has_initial_states"),
    "plain_rope": ((_MODEL, "_torch/pyexecutor/config_utils.py"), r'rope_type == "default"'),
    "state_snapshots": ((_ARGUMENTS,), r"\bmamba_state_(cache_interval|config)\b"),
    "snapshot_policy": ((_ARGUMENTS,), r"\bmamba_state_config\b"),
    "dflash": (("_torch/speculative/dflash.py",), r"\bupdate_mamba_states\b"),
    "marlin_on_hopper": (("_torch/modules/linear.py",), r"\bMarlinNVFP4LinearMethod\b"),
    "marlin_on_ada": (("_torch/utils.py",), r"\bis_nvfp4_marlin_supported_sm\b"),
    "marlin_for_moe": ((_MODEL,), r"\b_get_qwen35_moe_model_defaults\b"),
    "nvfp4_head_on_sm120": ((_MODEL,), r"get_sm_version\(\) in \(100, 103, 120\b"),
}
# This matches source that clears a prompt's state on every chunk, and not only on its first.
_CLEARS_EVERY_CHUNK = r"ssm_states\[state_indices_p\] = (0\b|torch\.zeros)"


def capabilities_of(release: Release) -> HostCapabilities:
    has: dict[str, Any] = {capability: since.holds(release) for capability, since in SINCE.items()}
    if AUTODEPLOY_REMOVED.holds(release):
        has["autodeploy"] = has["autodeploy_moe"] = False
    return HostCapabilities(release, **has)


UNKNOWN_HOST = replace(capabilities_of(ASSUMED_RELEASE), release=None)


def _installed_release(native: bool) -> Release:
    """Returns the installed release.

    If a development build's files contradict its number, it counts as the nearest release that they don't
    contradict.
    """
    name = host_version() or "of an unknown version"
    with contextlib.suppress(Qwen35Error):
        release = Release.parse(name)
        if SINCE["native"].holds(release) == native:
            return release
    return replace(SINCE["native"].earliest if native else LAST_CLASSIC_RELEASE, name=name)


def _native_signs(table: HostCapabilities) -> dict[str, bool]:
    """Late hosts move their code, so a missing sign decides only what the table leaves open."""
    found = {}
    for capability, (files, pattern) in _NATIVE_SIGNS.items():
        source = "".join(map(host_source, files))
        if re.search(pattern, source):
            found[capability] = True
        elif source and getattr(table, capability) is None:
            found[capability] = False
    if re.search(_CLEARS_EVERY_CHUNK, "".join(map(host_source, _MIXERS))):
        found["chunked_state"] = False
    return found


def probe_host() -> HostCapabilities:
    """Reads the installed host's source, without importing it. The table gives what no file shows."""
    if host_folder() is None:
        return UNKNOWN_HOST
    native = is_native()
    table = capabilities_of(_installed_release(native))
    found: dict[str, Any] = {"autodeploy": has_autodeploy()}
    if native:
        found["autodeploy_moe"] = has_file("_torch/auto_deploy/models/custom/modeling_qwen3_5_moe.py")
        found |= _native_signs(table)
    else:  # These signs were read in classic hosts, and later hosts have moved some of them.
        for capability, (files, pattern) in _SIGNS.items():
            if source := host_source(files):
                found[capability] = re.search(pattern, source) is not None
    return replace(table, **found)
