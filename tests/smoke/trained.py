"""A trained model in BF16, and ModelOpt's exports of one."""

from examples.quantize import quantize
from tests.convert.helpers import convert
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke import texts


def decoded_example(folder):
    return convert(EXAMPLE_MODEL, folder, dtype="bfloat16")


def exported(base, name, folder):
    """Calibrated on other text than `smoke --against` scores."""
    chats = "".join(
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}<|im_end|>\n"
        for question, opening in zip(texts.QUESTIONS, texts.OPENINGS, strict=False)
    )
    quantize(str(base), folder, chats + texts.journal(30), name, samples=8, length=128)
    return folder
