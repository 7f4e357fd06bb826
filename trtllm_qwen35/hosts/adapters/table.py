"""Everything that the host expects of Transformers and may not get. Importing this loads neither."""

from collections.abc import Callable
from typing import Any

from ...checkpoint.files import first_line
from ..patching import wrap
from ..source import HOST, host_source
from . import config_classes, export_patches, symbols
from .adapter import Adapter, Moment, Row, State
from .export_patches import BAMBA, QWEN3_NEXT, export_patch
from .symbols import moved_to, removed

_MODELS, _PATCHES = "_torch/models/modeling_", "_torch/auto_deploy/models/patches/"
_ENCODERS = (f"{_MODELS}clip.py", f"{_MODELS}siglip.py")
# Model types for which some host registers its own config, and where.
_HOST_CONFIGS = {
    "qwen3_next": f"{_MODELS}qwen3_next.py",
    "nemotron_h": f"{_MODELS}nemotron_h.py",
    "exaone_moe": f"{_MODELS}exaone_moe.py",
    "qwen3_5_moe": "_torch/auto_deploy/models/custom/modeling_qwen3_5_moe.py",
}


def _model_types_collide() -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    sources = (host_source(file) for name, file in _HOST_CONFIGS.items() if name in CONFIG_MAPPING_NAMES)
    calls = (call for source in sources for call in source.split("\nAutoConfig.register(")[1:])
    return any("exist_ok" not in call.partition(")")[0] for call in calls)


def _register_for_the_host(
    original: Callable[..., Any], model_type: str, config: type, exist_ok: bool = False
) -> Any:
    return original(model_type, config, exist_ok=exist_ok or config.__module__.startswith(HOST + "."))


def _admit_host_configs() -> str:
    from transformers import AutoConfig

    wrap(AutoConfig, "register", _register_for_the_host)
    return "the host's config classes replace those that Transformers has since gained"


ADAPTERS = (
    Adapter(
        "model types",
        f"AutoConfig.register to accept {', '.join(_HOST_CONFIGS)}",
        Moment.BEFORE_HOST,
        _model_types_collide,
        _admit_host_configs,
    ),
    Adapter(
        "mutable defaults",
        "a config class to take an annotated dict or list",
        Moment.BEFORE_AUTODEPLOY,
        config_classes.refused,
        config_classes.admit,
    ),
    removed(
        "transformers.AutoModelForVision2Seq",
        ("models/gpt/convert.py", "tools/multimodal_builder.py"),
        moved_to("transformers", "AutoModelForImageTextToText"),
    ),
    removed("transformers.modeling_utils.get_parameter_device", _ENCODERS, lambda: symbols.parameter_device),
    removed("transformers.modeling_utils.get_parameter_dtype", _ENCODERS, lambda: symbols.parameter_dtype),
    removed(
        "transformers.modeling_utils.load_sharded_checkpoint",
        (f"{_MODELS}llama.py", f"{_MODELS}llava_next.py", f"{_MODELS}hyperclovax.py"),
        moved_to("transformers.trainer_utils", "load_sharded_checkpoint"),
    ),
    removed(
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionRotaryEmbedding",
        (f"{_MODELS}qwen2vl.py",),
    ),
    removed(
        "transformers.models.pixtral.modeling_pixtral.position_ids_in_meshgrid", (f"{_PATCHES}pixtral.py",)
    ),
    removed(f"{BAMBA}.HybridMambaAttentionDynamicCache", (f"{_PATCHES}bamba.py",)),
    removed(f"{QWEN3_NEXT}.Qwen3NextDynamicCache", (f"{_PATCHES}qwen3_next.py",)),
    export_patch(
        "bamba",
        "BambaMixer.torch_forward, BambaModel._update_mamba_mask and BambaModel._update_causal_mask",
        BAMBA,
        export_patches.bamba,
        "ours patches the methods that this Transformers has",
    ),
    export_patch(
        "hf_qwen3_next_gdn",
        "Qwen3NextModel._update_linear_attn_mask",
        QWEN3_NEXT,
        export_patches.qwen3_next,
        "ours lets other models export, and raises for Qwen3-Next",
    ),
)
outcomes: dict[str, Row] = {}


def _outcome(adapter: Adapter) -> tuple[State, str]:
    try:
        return (State.ADAPTED, adapter.adapt()) if adapter.probe() else (State.NOT_NEEDED, "")
    except Exception as error:
        return State.CANNOT_ADAPT, f"{type(error).__name__}: {first_line(error)}"


def _adapt(moment: Moment) -> None:
    for adapter in ADAPTERS:
        if adapter.moment is moment and adapter.name not in outcomes:
            outcomes[adapter.name] = Row(adapter.name, *_outcome(adapter), adapter.expects)


def adapt_transformers() -> None:
    _adapt(Moment.BEFORE_HOST)


def adapt_for_autodeploy() -> None:
    _adapt(Moment.BEFORE_AUTODEPLOY)


def adapt_export_patches() -> None:
    _adapt(Moment.AFTER_AUTODEPLOY)
