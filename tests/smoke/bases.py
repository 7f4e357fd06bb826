"""The BF16 model that a fixture was exported from, under any Transformers."""

from tests.fixtures import edited, made
from tests.fixtures.source import random_tensor
from trtllm_qwen35 import open_checkpoint


def base_of(name, dest):
    """The fixtures' weights are seeded by name, so each can be made again. AWQ changes norms too."""
    checkpoint = open_checkpoint(made(name))
    shapes = {linear.weight.name: (linear.rows, linear.columns) for linear in checkpoint.all_linears()}
    shapes |= {stored.name: stored.shape for stored in checkpoint.tensors.plain.values()}

    def restore(tensors):
        tensors.clear()
        tensors |= {key: random_tensor(key, shape) for key, shape in shapes.items()}

    if checkpoint.config.num_experts:  # these are seeded as stacks
        return made("moe-vlm-bf16")
    edited(made(name), dest, tensors=restore, config=lambda config: config.pop("quantization_config"))
    (dest / "hf_quant_config.json").unlink()
    return dest
