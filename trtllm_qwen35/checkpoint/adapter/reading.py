"""Reads an adapter's folder, and accounts for every tensor in it."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...findings import first_few, refusal
from ...formats import FLOATS, TensorInfo
from ..config import TextConfig
from ..identify import ADAPTER_CONFIG
from ..layout import EMBEDDING, LM_HEAD
from ..names import canonical
from ..shards import tensors_in
from .settings import WITH_TRAINER, Settings, read_mlx_settings, read_settings
from .spellings import respelled
from .updates import Factors, Update, updates_of

WEIGHTS, MLX_WEIGHTS = "adapter_model.safetensors", "adapters.safetensors"
EMBEDDING_MODULE = EMBEDDING.removesuffix(".weight")
# ms-swift saves a wholly trained vision tower beside the adapter, and KTransformers the experts' factors.
_MORE_WEIGHTS = ("vit.safetensors", "fused_expert_lora.safetensors")
_MAY_HOLD_WEIGHTS = re.compile(r"non_lora.*|.*\.safetensors")
_NO_PART_OF_THE_ADAPTER = re.compile(r"(model|optimizer|value_head|\d+_adapters)\b.*")
_MAGNITUDE = "lora_magnitude_vector"
_FACTOR = re.compile(rf"(.+)\.(lora_(?:embedding_)?[AB]|{_MAGNITUDE})")
# VeLoRA and MonteCLoRA use these only in training, and PEFT merges both as plain LoRA.
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)(\.|$)")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: Settings
    updates: dict[str, Update]
    """The updates, by the canonical name of a linear or of the embedding."""
    replacements: dict[str, TensorInfo]
    """The tensors that were saved whole, by canonical name: `modules_to_save`, and embeddings."""

    def text_only(self) -> "Adapter":
        """Leaves out what is for the vision tower and the MTP head."""
        beside = ("visual.", "mtp.")
        return replace(
            self,
            updates={name: u for name, u in self.updates.items() if not name.startswith(beside)},
            replacements={name: t for name, t in self.replacements.items() if not name.startswith(beside)},
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / name for name in (WEIGHTS, *_MORE_WEIGHTS) if (folder / name).is_file()]
    if (folder / MLX_WEIGHTS).is_file():
        return [folder / MLX_WEIGHTS]
    fix = "download it; save a .bin file as safetensors, since pickles are never opened"
    raise refusal("adapter-invalid", f"the adapter has no {WEIGHTS}, nor MLX's {MLX_WEIGHTS}", fix, folder)


def _refuse_unread_files(folder: Path, read: list[Path]) -> None:
    names = sorted(file.name for file in folder.iterdir() if file not in read)
    unread = [n for n in names if _MAY_HOLD_WEIGHTS.fullmatch(n) and not _NO_PART_OF_THE_ADAPTER.fullmatch(n)]
    if unread:
        message = f"we don't know what {first_few(unread)} beside the adapter is for"
        fix = f"if it holds trained weights, {WITH_TRAINER}; otherwise move it out of the folder"
        raise refusal("adapter-invalid", message, fix, folder)


def _factors(module: str, tensors: dict[str, TensorInfo], settings: Settings) -> Factors:
    transposed = "lora_embedding_A" in tensors
    a, b = (tensors.get(f"lora_{'embedding_' if transposed else ''}{side}") for side in "AB")
    magnitude, file = tensors.get(_MAGNITUDE), next(iter(tensors.values())).file
    if a is None or b is None or len(tensors) > 2 + bool(magnitude):
        raise refusal("adapter-invalid", f"{module} lacks lora_A or lora_B", "save the adapter again", file)
    if bool(magnitude) != settings.use_dora:
        message = (
            f"{module} has DoRA's magnitudes, and {ADAPTER_CONFIG} doesn't ask for DoRA"
            if magnitude
            else f"{ADAPTER_CONFIG} asks for DoRA, and {module} lacks its magnitudes"
        )
        raise refusal("adapter-invalid", message, "save the adapter again", file)
    return Factors(a, b, transposed, magnitude)


def _joined(name: str, first: Update, second: Update) -> Update:
    """Joins two updates of a weight that was trained in parts. Each part must have rows of its own."""
    (term,) = second.terms
    is_apart = all(
        other.row_shift + other.shape[0] <= term.row_shift
        or term.row_shift + term.shape[0] <= other.row_shift
        for other in first.terms
    )
    if not is_apart or first.shape != second.shape:
        message = f"{first.terms[0].a} and {term.a} are both for {name}, and don't go together"
        raise refusal("adapter-invalid", message, "save the adapter again", term.a.file)
    return first._replace(terms=(*first.terms, term))


def _sorted_tensors(
    files: list[Path], is_mlx: bool
) -> tuple[dict[str, dict[str, TensorInfo]], dict[str, TensorInfo]]:
    """Returns the factors by module, and the tensors that were saved whole."""
    modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    replacements = {}
    for tensor in (tensor for file in files for tensor in tensors_in(file)):
        name = respelled(tensor, is_mlx=is_mlx)
        if _ONLY_FOR_TRAINING.search(name):
            continue
        if tensor.dtype not in FLOATS:
            message = f"{tensor} is not BF16, float16 or float32"
        elif match := _FACTOR.fullmatch(name):
            if modules[match[1]].setdefault(match[2], tensor) is tensor:
                continue
            message = f"the adapter has {tensor.name} twice, under two names"
        elif "lora" in name.lower():
            message = f"{tensor.name} belongs to a variant of LoRA that we don't know"
        elif is_mlx:  # MLX stores its norms and convolutions differently from us.
            message = f"{tensor.name} is no factor of LoRA, and we merge nothing else from MLX"
        else:
            replacements[canonical(name)] = tensor._replace(name=canonical(name))
            continue
        raise refusal("adapter-invalid", message, WITH_TRAINER, tensor.file)
    return modules, replacements


def read_adapter(folder: Path, config: TextConfig) -> Adapter:
    """Reads the adapter in `folder`. `config` is the base model's."""
    if not (folder / ADAPTER_CONFIG).is_file():
        inner = next((file.parent for file in sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))), None)
        fix = f"pass {inner}" if inner else "pass the folder that the trainer saved, or leave out --base"
        raise refusal("adapter-invalid", f"with --base, the adapter must hold {ADAPTER_CONFIG}", fix, folder)
    files = _weight_files(folder)
    _refuse_unread_files(folder, files)
    is_mlx = files[0].name == MLX_WEIGHTS
    settings = (read_mlx_settings if is_mlx else read_settings)(folder / ADAPTER_CONFIG)
    modules, replacements = _sorted_tensors(files, is_mlx)
    if not modules and not replacements:
        raise refusal("adapter-invalid", "the adapter has no tensors", "save it again", files[0])
    updates: dict[str, Update] = {}
    for wrapped, tensors in modules.items():
        module = wrapped.replace(".base_layer", "")  # PEFT wraps the experts once for each parameter
        factors = _factors(module, tensors, settings)
        # Tinker's export for serving calls a tied head the embedding, but keeps a linear's factors.
        is_head = canonical(module) == EMBEDDING_MODULE and not factors.transposed and not is_mlx
        if is_head and not (config.tie_word_embeddings and factors.a.shape[-1:] == (config.hidden_size,)):
            message = f"{factors.a} is a linear's factor, and {module} is an embedding"
            raise refusal("adapter-invalid", message, WITH_TRAINER, factors.a.file)
        for name, update in updates_of(LM_HEAD if is_head else module, factors, settings, config):
            name = canonical(name)
            updates[name] = _joined(name, updates[name], update) if name in updates else update
    return Adapter(folder, settings, updates, replacements)
