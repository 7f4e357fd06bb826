"""Accounts for every tensor: each has a place in the model, or a reason to be left out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..findings import Finding, Qwen35Error, error, first_few, refusal
from ..formats import FLOATS, PLAIN, ROLES, Linear, QuantizedEmbedding, TensorInfo, absent_tensor, recognise
from . import layout
from .config import FULL_ATTENTION, TextConfig
from .names import Extra, canonical, extra_kind
from .uniform_experts import split_alike_experts

_MISMATCH_FIX = "use the config.json that was saved with these weights, or export the model again"


@dataclass(frozen=True)
class Inventory:
    """The text model's tensors by canonical name. Routed experts are always one linear each."""

    linears: dict[str, Linear]
    """Every linear but the routed experts. Tied embeddings have no `lm_head`."""
    experts: dict[str, tuple[Linear, ...]]
    """Each `...mlp.experts` has gate, up and down of expert 0, then of expert 1, and so on."""
    plain: dict[str, TensorInfo]
    extras: dict[Extra, dict[str, TensorInfo]]
    """What lies beside the text model. Only the kinds that are there have an entry."""
    findings: tuple[Finding, ...]


class _Claims:
    """Hands out each stored tensor once, and remembers what was asked for in vain."""

    def __init__(self, tensors: list[TensorInfo]) -> None:
        self.modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        spelled: dict[str, dict[str, TensorInfo]] = {}
        for tensor in tensors:
            module, _, leaf = tensor.name.rpartition(".")
            leaves = spelled.get(module)
            if leaves is None:
                leaves = spelled[module] = self.modules[canonical(module)]
            if leaves.setdefault(leaf, tensor) is not tensor:
                first = leaves[leaf]
                message = f"{first.name} in {first.file.name} and {tensor.name} are the same tensor"
                raise refusal("tensor-duplicate", message, "remove the stale copy", tensor.file)

    def plain(self, name: str, shape: tuple[int, ...]) -> TensorInfo | None:
        module, _, leaf = name.rpartition(".")
        if name == layout.EMBEDDING and len(self.modules[module]) > 1:
            quantized = self.linear(module, *shape)
            return quantized and (
                quantized.weight if quantized.format is PLAIN else QuantizedEmbedding.of(quantized)
            )
        tensor = self.modules[module].pop(leaf, None)
        if tensor is None:
            self.missing.append(name)
        elif tensor.shape != shape or tensor.dtype not in FLOATS:
            self.misshapen.append(f"{tensor} should be floating-point {list(shape)}")
            return None
        return tensor

    def linear(self, name: str, rows: int, columns: int) -> Linear | None:
        leaves = self.modules[name]
        found = recognise(name, rows, columns, leaves)
        # This is the fast path for the usual case, in which every leaf has its role.
        if found and len(leaves) == len(found.tensors):
            del self.modules[name]
            return found
        if found is None and (role := absent_tensor(rows, leaves)):
            self.missing.append(f"{name}.{role}")
        elif found is None:
            stored = " with ".join(str(leaves[role]) for role in ROLES if role in leaves)
            self.misshapen.append(f"{stored} is no known form of a [{rows}, {columns}] weight")
        for role in ROLES:  # a scale of another format stays, and is reported as unexpected
            if found is None or leaves.get(role) in found.tensors:
                leaves.pop(role, None)
        return found

    def experts(self, stem: str, config: TextConfig) -> tuple[Linear, ...]:
        count, width, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
        shapes = list(layout.mlp_shapes(config, width))
        if not self.modules[stem]:
            found = [
                self.linear(f"{stem}.{i}.{part}", *shape) for i in range(count) for part, *shape in shapes
            ]
            return tuple(filter(None, found))
        gate_up = self.plain(f"{stem}.gate_up_proj", (count, 2 * width, hidden))
        down = self.plain(f"{stem}.down_proj", (count, hidden, width))
        if gate_up is None or down is None:
            return ()
        # Each expert's projections are consecutive bytes of the stacked tensors.
        return tuple(
            Linear(f"{stem}.{i}.{part}", rows, columns, PLAIN, stack.rows(position * rows, rows))
            for i in range(count)
            for (part, rows, columns), stack, position in zip(
                shapes, (gate_up, gate_up, down), (2 * i, 2 * i + 1, i), strict=True
            )
        )

    def rest(self) -> dict[str, TensorInfo]:
        return {f"{name}.{leaf}": t for name, leaves in self.modules.items() for leaf, t in leaves.items()}


def take_inventory(config: TextConfig, tensors: list[TensorInfo], folder: Path) -> Inventory:
    alike, others = split_alike_experts(config, tensors)
    claims = _Claims(others)
    plain = {name: t for name, shape in layout.plain_tensors(config) if (t := claims.plain(name, shape))}
    linears, experts = [], {}
    for index, kind in enumerate(config.layer_types):
        # The config has an absurd size, which no list of missing tensors would explain.
        if len(claims.missing) > len(tensors):
            break
        layer = f"model.layers.{index}"
        linears += [claims.linear(f"{layer}.{n}", *shape) for n, *shape in layout.layer_linears(config, kind)]
        if config.num_experts:
            stem = f"{layer}.mlp.experts"
            experts[stem] = alike.get(stem) or claims.experts(stem, config)
    # A stored head is used even where the config says tied: it may have been trained or quantized.
    if claims.modules[layout.LM_HEAD] or not config.tie_word_embeddings:
        linears.append(claims.linear(layout.LM_HEAD, config.vocab_size, config.hidden_size))

    extras: dict[Extra, dict[str, TensorInfo]] = defaultdict(dict)
    unexpected = []
    for name, tensor in claims.rest().items():
        if extra := extra_kind(name):
            extras[extra][name] = tensor
        else:
            unexpected.append(tensor.name)

    findings = []
    if claims.missing:
        message = f"the checkpoint lacks {first_few(claims.missing)}"
        findings.append(error("tensor-missing", message, _MISMATCH_FIX, folder))
    if claims.misshapen:
        findings.append(error("tensor-misshapen", first_few(claims.misshapen, 2), _MISMATCH_FIX, folder))
    incomplete = bool(findings)
    if unexpected:
        message = f"the model has no place for {first_few(unexpected)}"
        findings.append(error("tensor-unexpected", message, _MISMATCH_FIX, folder, forceable=not incomplete))
    if incomplete:
        raise Qwen35Error(*findings)
    by_name = {linear.name: linear for linear in linears if linear}
    return Inventory(by_name, experts, plain, dict(extras), tuple(findings))


def take_mtp_inventory(config: TextConfig, tensors: Iterable[TensorInfo], folder: Path) -> Inventory:
    """Returns the inventory of the MTP head's first layer, which is all that the published models have."""
    claims, layer, width = _Claims(list(tensors)), layout.MTP_LAYER, config.hidden_size
    plain = {name: t for name, shape in layout.mtp_plain_tensors(config) if (t := claims.plain(name, shape))}
    shapes = layout.layer_linears(config, FULL_ATTENTION)
    linears = [claims.linear(f"{layer}.{name}", *shape) for name, *shape in shapes]
    linears.append(claims.linear("mtp.fc", width, 2 * width))
    stem = f"{layer}.mlp.experts"
    experts = {stem: claims.experts(stem, config)} if config.num_experts else {}
    if faults := [*(f"it lacks {name}" for name in claims.missing), *claims.misshapen]:
        fix = "remove speculative_config, or export again with the original model's mtp.* tensors"
        raise refusal("mtp-missing", f"the MTP head is not whole: {first_few(faults, 2)}", fix, folder)
    return Inventory({linear.name: linear for linear in linears if linear}, experts, plain, {}, ())
