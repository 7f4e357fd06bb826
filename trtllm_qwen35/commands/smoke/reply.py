"""Plain `smoke`: does a checkpoint load and talk?"""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...backends.transformers.chat import Reply, best_device, encode_prompt, greedy_reply
from ...backends.transformers.model import load_model
from ...backends.transformers.tokenizer import open_tokenizer
from ...findings import Finding, Qwen35Error, error, note, warning
from .report import SmokeReport


def _judge(reply: Reply, max_tokens: int) -> Iterator[Finding]:
    if not reply.finite:
        fix = "export the checkpoint again: a weight or a scale is damaged, or overflows its dtype"
        yield error("logits-not-finite", "the model computed NaN or infinite logits", fix)
    elif not reply.text.strip():
        fix = "compare the chat template, the tokenizer and eos_token_id with the original model's"
        yield error("reply-empty", "the reply has no text", fix)
    elif not reply.stopped:
        yield note("reply-cut", f"the reply had not ended after {max_tokens} tokens", "raise --max_tokens")


def prove_reply(folder: Path, prompt: str, max_tokens: int, dtype: torch.dtype | str) -> SmokeReport:
    tokenizer, findings = open_tokenizer(folder), []
    prompt_ids = encode_prompt(tokenizer, prompt)
    if not tokenizer.chat_template:
        message = "there is no chat template, so the prompt was continued as plain text"
        fix = "for a chat model, copy chat_template.jinja from the original"
        findings.append(warning("template-missing", message, fix, folder))
    try:
        reply = greedy_reply(load_model(folder, dtype, best_device()), tokenizer, prompt_ids, max_tokens)
    except Qwen35Error as refused:
        return SmokeReport("", (*findings, *refused.findings))
    except torch.OutOfMemoryError:
        fix = "set CUDA_VISIBLE_DEVICES= to run on the CPU"
        return SmokeReport("", (error("out-of-memory", "the dequantized model does not fit the GPU", fix),))
    return SmokeReport(reply.text, (*findings, *_judge(reply, max_tokens)))
