"""Whether a plan can work. Each check is a function from a plan to findings, and a row of `CHECKS`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..findings import Finding
from ..planning.plan import Engine, Plan
from . import (
    autodeploy,
    capacity,
    drafting,
    embedded,
    hardware,
    host,
    kv_cache,
    llama_cpp,
    native,
    native_kernels,
    native_state,
    options,
    parallel,
    requests,
    speculation,
    vision,
    weights,
)

_CLASSIC = Engine.PYTORCH | Engine.AUTODEPLOY
_OURS = _CLASSIC | Engine.EMBEDDED
_NATIVE = Engine.NATIVE_PYTORCH
_READ_HOSTS = _CLASSIC | _NATIVE
_HOSTS = _READ_HOSTS | Engine.NATIVE_AUTODEPLOY
_ALL = _HOSTS | Engine.EMBEDDED | Engine.LLAMA_CPP


@dataclass(frozen=True)
class Check:
    run: Callable[[Plan], Iterable[Finding]]
    engines: Engine
    at_load: bool = True
    """False for advice that a running host gives itself, or that a load acts on."""
    needs_release: bool = False
    """True of classic hosts only, and so left out where the host is not known."""


CHECKS = (
    Check(weights.stored, _ALL),
    Check(weights.awq, _ALL),
    Check(weights.dequantized, _OURS),
    Check(weights.not_loaded, _OURS),
    Check(weights.four_bit_activations, _CLASSIC),
    Check(vision.vision, _OURS | Engine.LLAMA_CPP),
    Check(llama_cpp.geometry, Engine.LLAMA_CPP),
    Check(llama_cpp.memory, Engine.LLAMA_CPP),
    Check(llama_cpp.prompt_cache, Engine.LLAMA_CPP),
    Check(embedded.old_gpu, Engine.EMBEDDED),
    Check(embedded.memory, Engine.EMBEDDED),
    Check(native.acceptance, _NATIVE),
    Check(native.yarn, _NATIVE),
    Check(native_kernels.nvfp4, _NATIVE),
    Check(native_kernels.four_bit_activations, _NATIVE),
    Check(native_state.chunked_prefill, _NATIVE),
    Check(kv_cache.unsupported_type, _CLASSIC, needs_release=True),
    Check(kv_cache.missing_kernel, _NATIVE),
    Check(kv_cache.chosen_type, _READ_HOSTS),
    Check(options.geometry, _CLASSIC),
    Check(autodeploy.options, Engine.AUTODEPLOY),
    Check(parallel.sizes, _READ_HOSTS),
    Check(parallel.unsupported, _CLASSIC, needs_release=True),
    Check(speculation.saving_states, _READ_HOSTS),
    Check(drafting.settings, _CLASSIC, needs_release=True),
    Check(drafting.attention_kernel, Engine.PYTORCH, needs_release=True),
    Check(drafting.draft, Engine.PYTORCH, needs_release=True),
    Check(speculation.native_drafting, _NATIVE),
    Check(options.features, _CLASSIC, needs_release=True),
    Check(options.compiling, Engine.PYTORCH, needs_release=True),
    Check(options.batch_limit, _CLASSIC, needs_release=True),
    Check(capacity.fit, _READ_HOSTS),
    Check(capacity.headroom, Engine.PYTORCH | _NATIVE, at_load=False),
    Check(capacity.native_default, _NATIVE, at_load=False),
    Check(capacity.context, _READ_HOSTS, at_load=False),
    Check(requests.generation_config, _ALL, at_load=False),
    Check(requests.native_fields, _NATIVE, at_load=False),
    Check(host.supported, _HOSTS, at_load=False),
    Check(host.byte_order_marks, _READ_HOSTS, at_load=False),
    Check(hardware.generation, _HOSTS, at_load=False),
    Check(hardware.formats, _HOSTS, at_load=False),
    Check(hardware.blocks, _READ_HOSTS, at_load=False),
    Check(options.dtype, _READ_HOSTS, at_load=False),
    Check(options.graph_padding, _READ_HOSTS, at_load=False),
    Check(options.long_prompts, Engine.PYTORCH | _NATIVE, at_load=False),
    Check(native_state.block_reuse, _NATIVE, at_load=False),
    Check(speculation.absent_mtp, _READ_HOSTS, at_load=False),
    Check(autodeploy.native_model, Engine.NATIVE_AUTODEPLOY, at_load=False),
)


def check_plan(plan: Plan, *, before_start: bool = False) -> list[Finding]:
    """What a load checks; `before_start` adds the rest."""
    known = plan.target.host.release is not None
    checks = [
        check
        for check in CHECKS
        if plan.engine in check.engines
        and (check.at_load or before_start)
        and (known or not check.needs_release)
    ]
    return [finding for check in checks for finding in check.run(plan)]
