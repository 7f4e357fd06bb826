"""The models that we add to the PyTorch backend. `hosts.patch_table` lists what we wrap."""

from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm.inputs.registry import (
    MultimodalPlaceholderMetadata,
    MultimodalPlaceholderPlacement,
    register_input_processor,
)

from ....checkpoint.config import ARCHITECTURES, MODEL_TYPES
from ....checkpoint.vision_config import PLACEHOLDERS
from ...trtllm.runtime.model_types import register_model_types
from . import config
from .input_processor import InputProcessor
from .model import Qwen35ForCausalLM
from .vision import Qwen35WithVision


def register_all() -> None:
    register_model_types()
    for architecture in ARCHITECTURES:
        register_auto_model(architecture)(Qwen35ForCausalLM)
    register_auto_model(config.WITH_VISION)(Qwen35WithVision)
    placeholders = MultimodalPlaceholderMetadata(PLACEHOLDERS, MultimodalPlaceholderPlacement.BEFORE_TEXT, "")
    for model_type in MODEL_TYPES:
        register_input_processor(InputProcessor, model_type, placeholders)(Qwen35WithVision)
