"""Chooses the engine, in the same way for every command and every worker."""

from ..checkpoint import Checkpoint
from ..findings import refusal
from ..hosts.capabilities import HostCapabilities
from ..hosts.gpus import OLDEST_SM, Gpu
from ..hosts.options.values import Backend
from ..hosts.source import host_folder
from ..planning.plan import Plan
from ..planning.planner import plan_on
from ..planning.target import Target
from .autodeploy.engine import AutoDeployEngine, NativeAutoDeployEngine
from .base import ServingEngine
from .classic.engine import ClassicEngine
from .embedded.engine import EmbeddedEngine
from .llama_cpp.engine import LlamaCppEngine
from .native.engine import NativeEngine
from .requests import ServingRequest


def choose_backend(request: ServingRequest, gpu: Gpu | None, host: HostCapabilities) -> Backend:
    # The file overrides the flag, except on late hosts and where no host reads it.
    flag_wins = host.flags_win or request.backend in (Backend.LLAMA_CPP.value, Backend.TRANSFORMERS.value)
    written = request.file.get("backend")
    if name := (request.backend or written) if flag_wins else (written or request.backend):
        if name not in [backend.value for backend in Backend]:
            message = f"Qwen3.5 does not run on the backend {name!r:.80}"
            raise refusal("option-invalid", message, "--backend pytorch")
        return Backend(name)
    if not (request.assumes_host or host_folder()):
        return Backend.TRANSFORMERS
    if gpu is None or gpu.sm >= OLDEST_SM:
        return Backend.PYTORCH
    # The GPU is too old for the host. Of the other two engines, only llama.cpp takes an options file.
    return Backend.LLAMA_CPP if request.file.name or request.get("config") else Backend.TRANSFORMERS


def select_engine(target: Target, checkpoint: Checkpoint | None = None) -> ServingEngine:
    """Without a checkpoint, the engine is good for launching, tuning and reading options only."""
    if target.backend is Backend.PYTORCH:
        return NativeEngine() if target.host.native else ClassicEngine()
    if target.backend is Backend.AUTODEPLOY:
        has_its_own = target.host.autodeploy_moe and checkpoint and checkpoint.config.num_experts
        return NativeAutoDeployEngine() if has_its_own else AutoDeployEngine()
    return LlamaCppEngine() if target.backend is Backend.LLAMA_CPP else EmbeddedEngine()


def make_plan(checkpoint: Checkpoint, target: Target) -> Plan:
    return plan_on(select_engine(target, checkpoint), checkpoint, target)
