"""Fits an adapter to its base. The base is blamed only where its modules or shapes are another model's."""

from dataclasses import replace
from pathlib import Path

from ...findings import Qwen35Error, refusal
from ...formats import Linear, QuantizedEmbedding
from ...formats.plain import as_linear
from .. import layout
from ..checkpoint import Checkpoint, describe
from ..config import FULL_ATTENTION, LINEAR_ATTENTION, TextConfig, with_overrides
from ..layout import EMBEDDING, LM_HEAD
from ..names import Extra, canonical, extra_kind, pattern_of
from ..shards import read_headers
from .reading import EMBEDDING_MODULE, Adapter
from .settings import WITH_TRAINER
from .updates import misfit

_HEAD_WEIGHT = f"{LM_HEAD}.weight"
_PARTS = {Extra.VISION: "vision tower", Extra.MTP: "MTP head"}


def _tensors_of_the_family(config: TextConfig) -> set[str]:
    """Returns the patterns of the text tensors that any Qwen3.5 model has, dense or not."""
    kinds = (LINEAR_ATTENTION, FULL_ATTENTION)
    linears = [f"mlp.experts.{part}" for part in layout.MLP_PARTS] + [
        name
        for experts in (0, 1)
        for kind in kinds
        for name, *_ in layout.layer_linears(replace(config, num_experts=experts), kind)
    ]
    plain = (pattern_of(name) for name, _ in layout.plain_tensors(replace(config, layer_types=kinds)))
    stacks = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    return {_HEAD_WEIGHT, *stacks, *plain, *(f"{name}.weight" for name in linears)}


def _require_known_names(base: Checkpoint, adapter: Adapter) -> None:
    known = _tensors_of_the_family(base.config)
    for name in (*(f"{module}.weight" for module in adapter.updates), *adapter.replacements):
        kind = extra_kind(name)
        if kind in _PARTS and kind not in base.tensors.extras:
            message = f"the adapter changes {name}, and the base has no {_PARTS[kind]}"
            fix = "pass a base that has one, or add --text-only to convert"
            raise refusal("adapter-invalid", message, fix, base.folder)
        if not (name in base.tensors.extras[kind] if kind in _PARTS else kind or pattern_of(name) in known):
            message = f"the adapter has a tensor for {name}, which we know in no Qwen3.5 chat model"
            raise refusal("adapter-invalid", message, WITH_TRAINER, adapter.folder)


def _require_same_parts(base: Checkpoint, adapter: Adapter) -> None:
    """Checks the shapes of replaced vision and MTP tensors, since `describe` checks only the text model's."""
    for part in filter(None, (base.vision, base.mtp)):
        shapes = {name: tensor.shape for name, tensor in part.plain.items()}
        shapes |= {f"{name}.weight": (one.rows, one.columns) for name, one in part.linears.items()}
        for name, tensor in adapter.replacements.items():
            if tensor.shape != shapes.get(name, tensor.shape):
                raise misfit(f"{tensor} is {list(shapes[name])} there", adapter.settings, base.folder)


def _module_of(name: str) -> str:
    """Returns the unit that is replaced as a whole: a weight with its scales, or a layer's experts."""
    stem, experts, _ = name.partition(".experts.")
    return stem + experts if experts else name.rpartition(".")[0]


def _with_replacements(base: Checkpoint, adapter: Adapter, folder: Path) -> Checkpoint:
    replacements, touched = dict(adapter.replacements), {*adapter.updates, *adapter.replacements}
    # In training, a tied head and embedding part ways as soon as PEFT wraps either, unless it is told not to.
    if base.config.tie_word_embeddings and _HEAD_WEIGHT not in replacements:
        stays_tied = adapter.settings.ensure_weight_tying
        embedding_changed = touched & {EMBEDDING, EMBEDDING_MODULE} and not stays_tied
        if LM_HEAD in touched or embedding_changed:
            if isinstance(base.tensors.plain[EMBEDDING], QuantizedEmbedding):
                message = "the adapter unties the base's embedding, which is quantized"
                raise refusal("adapter-invalid", message, "pass the BF16 model as --base")
            saved_whole = replacements.get(EMBEDDING) if EMBEDDING_MODULE in adapter.updates else None
            head = saved_whole or base.tensors.plain[EMBEDDING]
            replacements[_HEAD_WEIGHT] = head._replace(name=_HEAD_WEIGHT)
    replaced = {_module_of(name) for name in replacements if not name.endswith(("bias", "A_log"))}
    kept = [
        tensor
        for tensor in read_headers(base.folder)
        if (name := canonical(tensor.name)) not in replacements
        and (_module_of(name) not in replaced or name.endswith("bias"))
    ]
    raw_config = base.raw_config
    embedding = replacements.get(EMBEDDING)
    if embedding and embedding.shape:  # training may have added tokens
        raw_config = with_overrides(raw_config, {"vocab_size": embedding.shape[0]})
    try:
        merged = describe(folder, raw_config, [*kept, *replacements.values()])
    except Qwen35Error as refused:
        cause = refused.findings[0]
        if cause.code == "tensor-missing":
            message = f"the adapter replaces only a part of a module, so {cause.message}"
            raise refusal("adapter-invalid", message, WITH_TRAINER, adapter.folder) from None
        raise misfit(cause.message, adapter.settings, base.folder) from None
    if merged.tensors.findings and not base.tensors.findings:
        raise misfit(merged.tensors.findings[0].message, adapter.settings, base.folder)
    return replace(merged, findings=base.findings, shards=base.shards)


def adapted(base: Checkpoint, adapter: Adapter, folder: Path) -> tuple[Checkpoint, dict[str, Linear]]:
    """Returns the base with the adapter's whole tensors in place, and the linears that the updates are for.

    `folder` has the small files of the result.
    """
    _require_known_names(base, adapter)
    _require_same_parts(base, adapter)
    checkpoint = _with_replacements(base, adapter, folder)
    linears: dict[str, Linear] = {linear.name: linear for linear in checkpoint.all_linears()}
    linears[EMBEDDING_MODULE] = as_linear(EMBEDDING_MODULE, checkpoint.tensors.plain[EMBEDDING])
    for part in filter(None, (checkpoint.vision, checkpoint.mtp)):
        linears |= part.linears
    for name, update in adapter.updates.items():
        a, b, *_ = update.terms[0]
        if name not in linears:
            raise misfit(f"the base has no {name}", adapter.settings, a.file)
        if update.shape != (linears[name].rows, linears[name].columns):
            raise misfit(f"{a} and {b} are not for {linears[name].weight}", adapter.settings, a.file)
    return checkpoint, {name: linears[name] for name in adapter.updates}
