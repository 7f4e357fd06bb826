"""What the front ends of the host's two backends share: check a plan, and fill in safe defaults."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from pydantic import TypeAdapter

from .... import __version__
from ....activation import SERVER
from ....checkpoint import Checkpoint
from ....checkpoint.files import Json
from ....checks import check_plan
from ....findings import Finding, log, logger, stop_on_errors
from ....hosts.capabilities import probe_host
from ....hosts.gpus import Gpu
from ....hosts.options.arguments import Arguments
from ....hosts.options.reader import OptionReader
from ....hosts.options.values import KV, Backend, Key, Options
from ....planning.plan import Plan
from ....planning.planner import plan_on
from ....planning.target import Target
from ...selection import make_plan, select_engine
from ..checks.capacity import memory_note
from ..defaults import Default, classic_defaults, with_defaults
from .serving.registration import require_routes

EVIDENCE = (
    "This extension was run on the source of TensorRT-LLM 1.2.0rc1 and 1.3.0rc3 on a CPU, written against "
    "1.2.1 and 1.3.0rc6, and never run on a GPU. `trtllm-qwen35 selftest` tests this installation."
)


NO_HOSTS_REUSE: tuple[Key, object] = ((KV, "enable_block_reuse"), False)
"""The host's own reuse keeps no recurrent state. Ours is switched on below its options."""


def current_gpu() -> Gpu | None:
    """Asks only for properties: a CUDA context in the front process would take memory from workers."""
    if not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = torch.cuda.get_device_properties(index)
    return Gpu(device.name, 10 * device.major + device.minor, device.total_memory)


def current_device(_module_name: str = "") -> torch.device:
    """Returns the worker's GPU, which holds all of its modules."""
    return torch.empty(0, device="cuda").device


def plan_here(checkpoint: Checkpoint, backend: Backend, arguments: Arguments) -> tuple[Plan, list[Finding]]:
    """Plans for this host and GPU. Also returns the findings about the arguments."""
    target = Target(backend, current_gpu(), host=probe_host())
    engine, read = select_engine(target, checkpoint), OptionReader(arguments, target.host)
    return plan_on(engine, checkpoint, replace(target, options=engine.read_options(read))), read.findings


def options_for_workers(plan: Plan) -> Json:
    """Returns all of the plan's options, with our defaults, in a form that the host's configs can carry."""
    return asdict(with_defaults(plan).target.options)


def worker_plan(checkpoint: Checkpoint, backend: Backend, sent: Json, rejected: Iterable[str] = ()) -> Plan:
    options = TypeAdapter(Options).validate_python(sent)
    target = Target(backend, current_gpu(), options, host=probe_host(), rejected=frozenset(rejected))
    return make_plan(checkpoint, target)


def admit(plan: Plan, findings: Iterable[Finding]) -> list[Default]:
    """Raises what can't work, logs the rest, and gives the options to change."""
    findings = [*findings, *check_plan(plan)]
    stop_on_errors(findings, force=plan.target.switches.force)
    backend = "AutoDeploy" if plan.target.backend is Backend.AUTODEPLOY else "the PyTorch backend"
    host = f"{backend} of {plan.target.host}"
    logger.info("%s serves %s on %s. %s", __version__, plan.checkpoint.architecture, host, EVIDENCE)
    defaults = classic_defaults(plan)
    log([*findings, memory_note(plan), *(default.finding for default in defaults)])
    return defaults


def replaced_features(args: Any) -> Iterator[tuple[Key, object]]:
    """Yields the changes that turn off host features which ours replace, and which would only cost time."""
    if args.guided_decoding_backend == "xgrammar":
        yield ("guided_decoding_backend",), None
    if SERVER in sys.modules:
        require_routes()
        yield ("num_postprocess_workers",), 0


def changed_arguments(args: Any, changes: Iterable[tuple[Key, object]]) -> dict[str, Any]:
    """Returns new top-level fields for `args`. Sections are copied, as the caller may share them."""
    fields: dict[str, Any] = {}
    for (name, *inner), value in changes:
        if inner:
            value = fields.get(name, getattr(args, name)).model_copy(update={inner[0]: value})
        fields[name] = value
    return fields
