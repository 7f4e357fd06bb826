"""A trained model in BF16, and ModelOpt's exports of one."""

import torch

from examples.quantize import quantize
from tests.convert.helpers import convert
from tests.fixtures import edited
from trtllm_qwen35 import load_model
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke import texts
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

TUNING_TEXT = texts.journal(200) + " ".join(texts.PASSAGES) * 5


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


def fine_tuned(base, folder, text, steps=60):
    """The text model after a short training on `text`."""
    torch.manual_seed(0)
    model = load_model(base, torch.float32).train().requires_grad_()
    ids = torch.tensor(load_tokenizer(base).encode(text))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        batch = torch.stack([ids[start : start + 48] for start in torch.randint(len(ids) - 48, (8,))])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = model.state_dict()

    def replace(tensors):
        for name in tensors:
            if (own := name.replace("language_model.", "")) in trained:
                tensors[name] = trained[own].to(tensors[name].dtype).clone()

    return edited(base, folder, tensors=replace)
