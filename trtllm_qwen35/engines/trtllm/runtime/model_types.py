"""Lets `AutoConfig` read a Qwen3.5 config under a Transformers that predates it.

The host's server needs the model type from it. We never take the model's settings from here.
"""

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig


class DenseConfig(PretrainedConfig):
    model_type = "qwen3_5"


class DenseTextConfig(PretrainedConfig):
    model_type = "qwen3_5_text"


class MoeConfig(PretrainedConfig):
    model_type = "qwen3_5_moe"


class MoeTextConfig(PretrainedConfig):
    model_type = "qwen3_5_moe_text"


def register_model_types() -> None:
    for config in (DenseConfig, DenseTextConfig, MoeConfig, MoeTextConfig):
        if config.model_type not in CONFIG_MAPPING:
            AutoConfig.register(config.model_type, config)
