"""A plan, and the questions that an engine answers about one. Callers never ask which engine it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..checkpoint import Checkpoint
from ..checkpoint.inventory import Inventory
from ..findings import Finding
from ..formats import TensorInfo
from .choice import Provider
from .kernel import Kernel
from .memory import Memory
from .modules import ModuleSpec
from .state import StateSpec
from .target import Target


@dataclass(frozen=True, eq=False)
class Plan:
    checkpoint: Checkpoint
    engine: "Engine"
    target: Target
    modules: tuple[ModuleSpec, ...]

    def modules_of(self, provider: Provider) -> list[ModuleSpec]:
        return [module for module in self.modules if module.kernel.provider is provider]

    def with_options(self, **changes: Any) -> "Plan":
        """Changes options that bear on no module's kernel or shape."""
        return replace(self, target=self.target.with_options(**changes))

    @property
    def dtype(self) -> str:
        return self.target.dtype(self.checkpoint.config)

    @property
    def state(self) -> StateSpec:
        options = self.target.options
        dtype = self.checkpoint.state_dtype if options.state_dtype == "auto" else options.state_dtype
        return StateSpec.of(self.checkpoint.config, options.head_ranks, self.dtype, dtype)

    @property
    def why_no_images(self) -> str | None:
        return self.engine.why_no_images(self.checkpoint, self.target)

    @property
    def loads_vision(self) -> bool:
        return self.why_no_images is None

    @property
    def loads_mtp(self) -> bool:
        return self.engine.runs_mtp and self.target.options.speculation == "MTP" and self.checkpoint.has_mtp

    @property
    def plain_tensors(self) -> dict[str, TensorInfo]:
        """The tensors that are loaded beside the modules."""
        return {name: t for part in self.engine.inventories(self) for name, t in part.plain.items()}

    @property
    def fp8_kv_cache(self) -> bool:
        return self.engine.has_fp8_kv_cache(self)

    @property
    def reuses_prefixes(self) -> bool:
        return self.engine.reuses_prefixes(self)

    @cached_property
    def memory(self) -> Memory:
        return self.engine.memory(self)

    @property
    def batch_size(self) -> int:
        options = self.target.options
        return options.max_batch_size or self.memory.default_batch_size(options.max_num_tokens)


@dataclass(frozen=True)
class Check:
    run: Callable[[Plan], Iterable[Finding]]
    at_load: bool = True
    """This is false for advice that a running host gives itself, or that a load acts on."""
    needs_release: bool = False
    """The check is skipped if the host's release is unknown."""


class Engine(ABC):
    checks: tuple[Check, ...]
    fuses_projections = False
    tensor_parallel = False
    """Whether it divides each weight among its GPUs. If not, each GPU gets whole layers."""
    runs_mtp = False

    @abstractmethod
    def kernels(self, target: Target) -> Sequence[Kernel]:
        """Returns the kernels for quantized modules, the preferred one first."""

    @abstractmethod
    def memory(self, plan: Plan) -> Memory: ...

    def resolve(self, plan: Plan) -> Target:
        """Returns the target with the options that this engine decides itself. `plan` has no modules yet."""
        return plan.target

    def inventories(self, plan: Plan) -> list[Inventory]:
        """Returns the parts of the checkpoint whose linears become modules."""
        return [plan.checkpoint.tensors]

    def has_fp8_kv_cache(self, plan: Plan) -> bool:
        return False

    def reuses_prefixes(self, plan: Plan) -> bool:
        return bool(plan.target.options.block_reuse)

    def why_no_images(self, checkpoint: Checkpoint, target: Target) -> str | None:
        if not checkpoint.has_vision:
            return "this checkpoint is text-only: it has no vision tower"
        if not target.switches.vision:
            return "vision is off; start the server with TRTLLM_QWEN35_VISION=1"
        return None
