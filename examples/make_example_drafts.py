"""Train an MTP head and an EAGLE3 draft for the example model, on a CPU.

    python examples/make_example_drafts.py MODEL DRAFT

The head is added to the checkpoint in MODEL, in BF16 as in published exports. The draft is written to DRAFT.
Needs Transformers 5 and ModelOpt.
"""

import argparse
import json
import random
from pathlib import Path
from typing import NamedTuple

import torch
from drafts import Eagle3Draft, MtpHead
from make_example_model import BATCH_SIZE, IGNORED, SEED, encode, load_export, random_chat, write_json
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import LlamaConfig, PreTrainedTokenizerFast, Qwen3_5ForConditionalGeneration

BATCHES, STEPS = 40, 400
LEARNING_RATE = 2e-3
DRAFT_TOKENS = 3
DRAFT_VOCABULARY = 256


class Batch(NamedTuple):
    hidden_states: tuple[Tensor, ...]
    next_embeddings: Tensor
    targets: Tensor
    """For each row, the token after the next, or `IGNORED` outside the reply."""


@torch.no_grad()
def read_chats(model: Qwen3_5ForConditionalGeneration, tokenizer: PreTrainedTokenizerFast) -> list[Batch]:
    rng, batches = random.Random(SEED), []
    for i in range(BATCHES):
        inputs, targets = encode(tokenizer, [random_chat(rng, i % 2 == 1) for _ in range(BATCH_SIZE)])
        states = model(inputs[:, :-1], use_cache=False, output_hidden_states=True).hidden_states
        batches.append(Batch(states, model.get_input_embeddings()(inputs[:, 1:]), targets[:, 1:]))
    return batches


def train(
    draft: MtpHead | Eagle3Draft, batches: list[Batch], lm_head: torch.nn.Module, vocabulary: Tensor
) -> None:
    """After the first pass, half of the rows get the draft's own states, as when it drafts further."""
    optimizer = torch.optim.AdamW(draft.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        scored = batch.targets != IGNORED
        wanted = torch.searchsorted(vocabulary, batch.targets[scored])
        states = given = draft.from_target(batch.hidden_states)
        loss = torch.zeros(())
        for _ in range(DRAFT_TOKENS):
            own, logits = draft(states, batch.next_embeddings, lm_head)
            loss = loss + torch.nn.functional.cross_entropy(logits[scored], wanted) / DRAFT_TOKENS
            own = torch.cat((given[:, :1], own[:, :-1]), dim=1)
            states = torch.where(torch.rand(*scored.shape, 1) < 0.5, own, given)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 30, 1 - step / STEPS)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        if step % 50 == 0:
            print(f"{type(draft).__name__}, step {step}: loss {loss.item():.4f}", flush=True)


def add_head(folder: Path, head: MtpHead) -> None:
    tensors = load_file(folder / "model.safetensors") | head.bfloat16().state_dict(prefix="mtp.")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config, quantization = (
        json.loads((folder / name).read_text()) for name in ("config.json", "hf_quant_config.json")
    )
    config["text_config"]["mtp_num_hidden_layers"] = 1
    for unquantized in (
        config["quantization_config"]["ignore"],
        quantization["quantization"]["exclude_modules"],
    ):
        unquantized[:] = sorted({*unquantized, "mtp*"})
    write_json(folder / "config.json", config)
    write_json(folder / "hf_quant_config.json", quantization)


def eagle3_config(hidden_size: int, vocab_size: int) -> LlamaConfig:
    """Its heads are as wide as Llama's, which is half of the target's."""
    return LlamaConfig(
        architectures=["LlamaForCausalLMEagle3"],
        hidden_size=hidden_size,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=128,
        vocab_size=vocab_size,
        draft_vocab_size=DRAFT_VOCABULARY,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        dtype="bfloat16",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a checkpoint from make_example_model.py")
    parser.add_argument("draft", type=Path, help="the folder to write the EAGLE3 draft to")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    model = load_export(args.model, round_activations=False).float().requires_grad_(False)
    text = model.config.text_config
    batches = read_chats(model, PreTrainedTokenizerFast.from_pretrained(args.model))

    head = MtpHead(text)
    train(head, batches, model.lm_head, torch.arange(text.vocab_size))
    add_head(args.model, head)

    said = torch.cat([batch.targets[batch.targets != IGNORED] for batch in batches])
    commonest = said.bincount(minlength=text.vocab_size).topk(DRAFT_VOCABULARY).indices.sort().values
    config = eagle3_config(text.hidden_size, text.vocab_size)
    draft = Eagle3Draft(config)
    draft.keep_tokens(commonest)
    train(draft, batches, model.lm_head, commonest)
    config.save_pretrained(args.draft)
    save_file(draft.bfloat16().state_dict(), args.draft / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
