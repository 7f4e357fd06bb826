"""Plain `smoke`: does a checkpoint load and talk?"""

from typing import Any

import torch

from ... import load_model
from ...api.generator import Generation, Prompt
from ...checkpoint import Checkpoint
from ...engines.embedded.runtime.generation import generate
from ...engines.embedded.runtime.placement import best_device
from ...findings import Qwen35Error, error, note, refusal, warning
from ...sampling.settings import Sampling
from ...sampling.vocabulary import VocabularySource
from .prompts import Prompter
from .report import SmokeReport


def greedy_reply(model: Any, prompter: Prompter, question: str, max_tokens: int) -> tuple[str, bool]:
    """Returns the reply's text, and whether it ended with a stop token."""
    if not (prompt_ids := prompter.turn(question).ids):
        raise refusal("option-invalid", "the prompt has no tokens", "pass some text as the prompt")
    sampling = Sampling(temperature=0, stop_tokens=tuple(prompter.stops))
    vocabulary = VocabularySource(model.name_or_path, prompter.vocab_size, prompter.stops)
    generation = Generation(Prompt(list(prompt_ids)), sampling, max_tokens)
    tokens = [output.tokens[0].id for output in generate(model, generation, vocabulary)]
    stopped = tokens[-1] in prompter.stops
    return prompter.decode(*tokens[: len(tokens) - stopped], special=False), stopped


def prove_reply(
    checkpoint: Checkpoint, prompt: str, max_tokens: int, dtype: torch.dtype | str
) -> SmokeReport:
    folder, prompter, findings = checkpoint.folder, Prompter(checkpoint), []
    if not prompter.has_template:
        message = "there is no chat template, so the prompt was continued as plain text"
        fix = "for a chat model, copy chat_template.jinja from the original"
        findings.append(warning("template-missing", message, fix, folder))
    try:
        text, stopped = greedy_reply(load_model(folder, dtype, best_device()), prompter, prompt, max_tokens)
    except Qwen35Error as refused:
        return SmokeReport("", (*findings, *refused.findings))
    except torch.OutOfMemoryError:
        fix = "set CUDA_VISIBLE_DEVICES= to run on the CPU"
        return SmokeReport("", (error("out-of-memory", "the dequantized model does not fit the GPU", fix),))
    if not text.strip():
        fix = "compare the chat template, the tokenizer and eos_token_id with the original model's"
        findings.append(error("reply-empty", "the reply has no text", fix))
    elif not stopped:
        message = f"the reply had not ended after {max_tokens} tokens"
        findings.append(note("reply-cut", message, "raise --max_tokens"))
    return SmokeReport(text, tuple(findings))
