"""What the commands ask of an engine, beyond planning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..api.media import MediaPolicy
from ..checkpoint import Checkpoint
from ..checkpoint.chat_template import ChatStyle
from ..checkpoint.metadata import MIXED
from ..findings import Finding, refusal
from ..formats import PLAIN, Linear
from ..hosts.options.reader import OptionReader, read_common_options
from ..hosts.options.values import Key, Options
from ..planning.plan import Engine, Plan
from ..planning.target import Target
from .requests import Parsers, RecipeRequest, ServingRequest

_USEFUL_CONTEXT, _SHORT_CONTEXT = 32768, 8192


@dataclass(frozen=True)
class Deployment:
    request: ServingRequest
    engine: "ServingEngine"
    plan: Plan
    style: ChatStyle | None
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Launch:
    """A `serve` command."""

    request: ServingRequest
    host: str
    port: int
    words: Sequence[str]
    """The flags of `trtllm-serve`, as they were typed."""
    flag_names: Callable[[], list[str]]
    """Returns the names among `words`, and raises a usage error for one that we don't know."""
    check: Callable[[ServingRequest], Deployment]


class Capacity(NamedTuple):
    """How much a plan serves. `lines` says it for `check`'s summary."""

    kv_dtype: str
    batch_size: int
    longest_context: int | None
    largest_batch: int | None
    lines: dict[str, str]


class Loader:
    """What an engine's loader needs of a converted checkpoint. Our own takes whatever we can read."""

    is_strict = False
    """A strict loader trusts the metadata, reads two dialects of it, and takes no float32 weights."""

    def objections(self, plan: Plan) -> Iterable[Finding]:
        return ()

    def with_input_scales(self, checkpoint: Checkpoint) -> tuple[Checkpoint, tuple[str, ...]]:
        """Returns the checkpoint with the activation scales that it lacked, and their linears' names."""
        return checkpoint, ()

    def why_decoded(self, plan: Plan, beside: list[Linear]) -> dict[str, str]:
        """Returns each linear that must be decoded, with the reason. `beside` has the tower's and MTP's."""
        parts = ((module, part) for module in plan.modules if module.dequantized for part in module.parts)
        return {part.name: module.why_dequantized for module, part in parts if part.format is not PLAIN}

    def drops_kv_cache(self, plan: Plan) -> bool:
        return False

    def labels_as_mixed(self, plan: Plan) -> bool:
        return plan.checkpoint.metadata.algorithm == MIXED


class ServingEngine(Engine):
    launcher: str
    """The `module:function` that takes a `Launch` and serves until it is stopped."""
    loader = Loader()

    @abstractmethod
    def describe(self, target: Target) -> str: ...

    @abstractmethod
    def check_request(
        self, request: ServingRequest, target: Target, style: ChatStyle | None
    ) -> Iterable[Finding]:
        """Checks the keys and flags that are no part of the plan."""

    def check_installation(self, request: ServingRequest, target: Target) -> Iterable[Finding]:
        """Checks what is installed. This may start processes, so a command calls it once."""
        return ()

    def read_options(self, read: OptionReader) -> Options:
        return read_common_options(read)

    def safe_flags(self, deployment: Deployment) -> dict[Key, object]:
        """Returns the flags that `serve` adds to the user's."""
        return {}

    def command(self, plan: Plan) -> tuple[str, ...]:
        """Returns the program that a recipe tells the user to run."""
        return "trtllm-qwen35", "serve"

    def served_source(self, deployment: Deployment) -> str:
        """Returns the checkpoint that the launcher hands on."""
        return str(deployment.request.source)

    def capacity(self, plan: Plan) -> Capacity:
        needs, kv_dtype = plan.memory, "FP8" if plan.fp8_kv_cache else plan.dtype
        tokens = needs.longest_context(plan.batch_size, plan.target.options.memory_fraction)
        longest = tokens and min(tokens, plan.checkpoint.config.longest_context)
        return Capacity(kv_dtype, plan.batch_size, longest, needs.largest_batch(), {})

    def tuner(self, target: Target, request: RecipeRequest) -> "Tuner":
        fix = "run `trtllm-qwen35 serve CKPT`, or use --backend llama.cpp"
        raise refusal("option-invalid", f"{self.describe(target)} takes no options file", fix)


Lines = Iterator[tuple[str, str]]
"""Lines of an options file, each with the reason for it."""


@dataclass(frozen=True)
class Tuner(ABC):
    """Proposes the plans that `recipe` tries, and writes out the one that it takes."""

    engine: ServingEngine
    target: Target
    request: RecipeRequest

    @abstractmethod
    def candidates(self, checkpoint: Checkpoint, gpus: int) -> Iterator[Plan]:
        """Yields plans that are sized to the GPU, the best first."""

    @abstractmethod
    def lines(self, plan: Plan) -> Lines: ...

    def parsers(self, style: ChatStyle) -> Parsers:
        return Parsers()

    def gpu_counts(self) -> tuple[int, ...]:
        return (self.request.gpus or 1,)

    def servable_context(self, checkpoint: Checkpoint) -> int:
        return checkpoint.config.longest_context

    def context_goal(self, checkpoint: Checkpoint) -> int:
        """Returns what a plan must hold before a larger batch or a further feature is worth its memory."""
        limit, wanted = self.servable_context(checkpoint), self.request.context
        if wanted and wanted > limit:
            message = f"a context of {wanted} tokens is longer than the {limit} that this host's RoPE serves"
            raise refusal("context-too-long", message, f"--max_seq_len {limit}")
        return wanted or min(limit, _SHORT_CONTEXT if self.request.goal else _USEFUL_CONTEXT)


def refuse_media_policy() -> None:
    """A launcher calls this unless its server has our routes, which alone can keep to the policy."""
    if MediaPolicy.from_environment() != MediaPolicy():
        message = "this engine's own server reads media, and can't be limited to allowed domains or a folder"
        fix = "leave out --allowed_media_domains and --allowed_local_media_path, and limit it with a firewall"
        raise refusal("option-invalid", message, fix)
