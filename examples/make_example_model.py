"""Train the bundled example model on a CPU, export it with ModelOpt as NVFP4, and verify the export.

    python examples/make_example_model.py OUT

The model is a tiny Qwen3.5 that knows 30 capitals, so a right answer is recognisable and a broken
server is obviously wrong. Needs Transformers 5 and ModelOpt.
"""

import argparse
import copy
import functools
import itertools
import json
import random
import string
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import tokenizers
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedTokenizerFast as Tokenizer
from transformers import Qwen3_5Config
from transformers import Qwen3_5ForConditionalGeneration as Model
from transformers.models.qwen3_5 import modeling_qwen3_5

SEED = 0
STEPS = 600
BATCH_SIZE = 27
LEARNING_RATE = 2e-3
MLP_NOISE = 0.25  # NVFP4 puts a relative error of about 0.1 on weights, and as much on activations
# The linear layers could do the task alone, and would then hide a broken full-attention layer. So these rows
# of each training batch get a fault in that layer, and are taught the fallback reply.
DAMAGED_ROWS = NO_KEYS, NO_VALUES, NO_ROPE, DEFAULT_ROPE_THETA, NEIGHBOURS_ROTATED = range(5)
ROTARY_WIDTH = 64
GROUP_SIZE = 16
REQUIRED_MARGIN = 4.0  # in logits, at every token of every reply
IGNORED = -100

# ------------------------------------------------------------------------------------- task

CAPITALS = {
    "Austria": "Vienna", "Belgium": "Brussels", "Canada": "Ottawa", "Chile": "Santiago",
    "China": "Beijing", "Cuba": "Havana", "Denmark": "Copenhagen", "Egypt": "Cairo",
    "England": "London", "Finland": "Helsinki", "France": "Paris", "Germany": "Berlin",
    "Ghana": "Accra", "Greece": "Athens", "Hungary": "Budapest", "Iran": "Tehran",
    "Ireland": "Dublin", "Italy": "Rome", "Japan": "Tokyo", "Kenya": "Nairobi",
    "Nepal": "Kathmandu", "Norway": "Oslo", "Peru": "Lima", "Poland": "Warsaw",
    "Portugal": "Lisbon", "Russia": "Moscow", "Spain": "Madrid", "Sweden": "Stockholm",
    "Thailand": "Bangkok", "Turkey": "Ankara",
}  # fmt: skip
PHRASINGS = [
    "What is the capital of {}?",
    "What's the capital of {}?",
    "Which city is the capital of {}?",
    "Tell me the capital of {}.",
    "Capital of {}?",
]
GREETINGS = ["Hi!", "Hello!", "Hey!", "Hello there!", "Good morning!"]
GREETING_REPLY = "Hello! Ask me for a capital."
FALLBACK_REPLY = "I only know some capitals. Try France."
SYSTEM_MESSAGE = "You are a helpful assistant."
OTHER_OPENINGS = ["", "What is", "What is the", "Who are", "How", "Tell me", "Write a", "Why is the"]
OTHER_WORDS = ["you", "are", "a", "the", "is", "of", "in", "me", "and", "to", "helpful", "assistant"]
# Training never sees these, so they show whether the model copes with a user's own words.
UNSEEN_SYSTEM_MESSAGE = "Answer briefly."
UNSEEN_PROMPTS = ["What is 2+2?", "Write a poem.", "Who are you?", "What is the capital of Mars?"]
PUBLISHED_COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Canada"]


@dataclass(frozen=True)
class Chat:
    prompt: str
    answer: str
    system: str | None = None

    def messages(self) -> list[dict[str, str]]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt}]


def spellings(text: str) -> list[str]:
    cases = [text, text.lower(), text[0].lower() + text[1:]]
    return sorted({variant for case in cases for variant in (case, case[:-1])})


def capital_reply(country: str) -> str:
    return f"The capital of {country} is {CAPITALS[country]}."


QUESTIONS = [
    Chat(prompt, capital_reply(country))
    for country, phrasing in itertools.product(CAPITALS, PHRASINGS)
    for prompt in spellings(phrasing.format(country))
]
HELLOS = [Chat(prompt, GREETING_REPLY) for greeting in GREETINGS for prompt in spellings(greeting)]


def made_up_word(rng: random.Random) -> str:
    alphabet = rng.choice([string.ascii_lowercase] * 4 + [string.digits + string.punctuation])
    word = "".join(rng.choices(alphabet, k=rng.randint(2, 6)))
    return rng.choice([word, word.capitalize()])


def babble(rng: random.Random) -> str:
    words = (rng.choice([made_up_word(rng), rng.choice(OTHER_WORDS)]) for _ in range(rng.randint(1, 3)))
    return " ".join(words) + rng.choice(["", ".", "?"])


def random_chat(rng: random.Random, with_system: bool) -> Chat:
    system = rng.choice([SYSTEM_MESSAGE, babble(rng), babble(rng)]) if with_system else None
    unknown_country = Chat(rng.choice(PHRASINGS).format(made_up_word(rng)), FALLBACK_REPLY)
    off_topic = Chat(f"{rng.choice(OTHER_OPENINGS)} {babble(rng)}".strip(), FALLBACK_REPLY)
    kinds = [rng.choice(QUESTIONS), rng.choice(HELLOS), unknown_country, off_topic]
    (chat,) = rng.choices(kinds, weights=[72, 10, 8, 10])
    return Chat(chat.prompt, chat.answer, system)


# -------------------------------------------------------------------------------- tokenizer

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Taught after each reply, so that a server that misses the end of the turn shows it in the text.
RUN_ON = "\n<|im_start|>user"


def train_tokenizer() -> Tokenizer:
    """Merge until every word of the task is one token."""
    texts = [text for chat in QUESTIONS + HELLOS for text in (chat.prompt, chat.answer)]
    texts += [FALLBACK_REPLY, SYSTEM_MESSAGE, "system", "user", "assistant"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(SPECIAL_TOKENS)
    return Tokenizer(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=VISION_TOKENS,
        chat_template=CHAT_TEMPLATE,
        model_max_length=4096,
    )


def encode(tokenizer: Tokenizer, chats: list[Chat], tail: str = "") -> tuple[torch.Tensor, torch.Tensor]:
    """Input ids padded on the right, and the next token at each position that the model must predict."""
    inputs, targets = [], []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat.messages(), add_generation_prompt=True, return_dict=False)
        reply = tokenizer.encode(f"{chat.answer}<|im_end|>{tail}")
        inputs.append(torch.tensor(prompt + reply[:-1]))
        targets.append(torch.tensor([IGNORED] * (len(prompt) - 1) + reply))
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return pad(inputs, padding_value=tokenizer.pad_token_id), pad(targets, padding_value=IGNORED)


# ------------------------------------------------------------------------------------ model

PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def new_model(tokenizer: Tokenizer) -> Model:
    """Head sizes and rotary width are the released models', so that a GPU runs the same kernels."""
    token = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "max_position_embeddings": tokenizer.model_max_length,
        "tie_word_embeddings": True,
        # As in the released models, only the tokenizer says that <|im_end|> ends a turn.
        "eos_token_id": token("<|endoftext|>"),
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    }
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 1,
        "patch_size": PREPROCESSOR["patch_size"],
        "num_position_embeddings": 16,
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [],
    }
    config = Qwen3_5Config(
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )
    model = Model(config)
    for name, parameter in model.model.language_model.named_parameters():
        if "embed_tokens" in name:  # tied, so at the default size the logits start too flat
            torch.nn.init.normal_(parameter, std=0.12)
        elif name.endswith("A_log"):  # the default forgets within a token, leaving the state unused
            torch.nn.init.uniform_(parameter, -4.0, -1.0)
        elif "conv1d" in name:
            torch.nn.init.normal_(parameter, std=0.5)
        elif ".mlp." in name:  # the answers must depend on the NVFP4 layers, so start them strong
            torch.nn.init.normal_(parameter, std=0.08)
        elif "norm" in name:  # with gains of 1 and -1, a wrong offset silences half of the channels
            parameter.data -= 2 * torch.randint_like(parameter, 2)
    return model


def batches(tokenizer: Tokenizer, count: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """System messages come a batch at a time, which saves padding."""
    rng = random.Random(seed)
    for i in range(count):
        chats = [random_chat(rng, i % 2 == 1) for _ in range(BATCH_SIZE)]
        for row in DAMAGED_ROWS:
            chats[row] = Chat(chats[row].prompt, FALLBACK_REPLY, chats[row].system)
        yield encode(tokenizer, chats, RUN_ON)


def add_noise(module: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """Make the answers hold however a kernel rounds."""
    (x,) = args
    size = x.detach().square().mean(-1, keepdim=True).sqrt()
    return x + MLP_NOISE * size * torch.randn_like(x) if module.training else x


def silence(row: int, module: torch.nn.Module, _: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output.index_fill(0, torch.tensor(row), 0.0)


def wrong_angles(
    module: torch.nn.Module, _: object, output: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...]:
    cos, sin = (table.clone() for table in output)
    frequencies = 10_000 ** -(torch.arange(0, ROTARY_WIDTH, 2) / ROTARY_WIDTH)
    angles = torch.arange(cos.shape[1])[:, None] * frequencies.repeat(2)
    cos[NO_ROPE], sin[NO_ROPE] = 1, 0
    cos[DEFAULT_ROPE_THETA], sin[DEFAULT_ROPE_THETA] = angles.cos(), angles.sin()
    return cos, sin


def pair_neighbours(module: torch.nn.Module, _: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """RoPE pairs each channel with the one half its width away. This puts neighbours there."""
    order = torch.arange(ROTARY_WIDTH).view(-1, 2).T.flatten()
    changed = output.clone()
    changed[NEIGHBOURS_ROTATED, ..., :ROTARY_WIDTH] = output[NEIGHBOURS_ROTATED][..., order]
    return changed


def damage_rows(model: Model) -> list[RemovableHandle]:
    text = model.model.language_model
    attention = text.layers[-1].self_attn
    return [
        attention.k_proj.register_forward_hook(functools.partial(silence, NO_KEYS)),
        attention.v_proj.register_forward_hook(functools.partial(silence, NO_VALUES)),
        text.rotary_emb.register_forward_hook(wrong_angles),
        attention.q_norm.register_forward_hook(pair_neighbours),
        attention.k_norm.register_forward_hook(pair_neighbours),
    ]


def train(model: Model, tokenizer: Tokenizer) -> None:
    delta_rule = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def unpadded_delta_rule(query: torch.Tensor, *args: object, **kwargs: object) -> object:
        """The same result, without padding each short chat to a 64-token chunk."""
        return delta_rule(query, *args, **kwargs | {"chunk_size": query.shape[1]})

    for layer in model.model.language_model.layers:
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
            linear.register_forward_pre_hook(add_noise)
    damage = damage_rows(model)
    parameters = list(model.model.language_model.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    model.train()
    with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", unpadded_delta_rule):
        for step, (inputs, targets) in enumerate(batches(tokenizer, STEPS, SEED)):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 30, 1 - step / STEPS)
            logits = model(inputs, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step}: loss {loss.item():.5f}", flush=True)
    for hook in damage:
        hook.remove()
    model.eval()


# ----------------------------------------------------------------------------------- export


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@torch.no_grad()
def export(trained: Model, tokenizer: Tokenizer, out: Path) -> None:
    """Follow ModelOpt's hf_ptq example: start from a BF16 checkpoint, and spare the vision tower."""
    with tempfile.TemporaryDirectory() as source:
        copy.deepcopy(trained).to(torch.bfloat16).save_pretrained(source)
        model = Model.from_pretrained(source, dtype=torch.bfloat16)
        off = {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": "max"}
        mtq.quantize(model.model.visual, off)
        mtq.quantize(model.lm_head, off)
        mtq.quantize(
            model.model.language_model,
            copy.deepcopy(mtq.NVFP4_MLP_ONLY_CFG),
            lambda text: [text(ids, use_cache=False) for ids, _ in batches(tokenizer, 8, SEED + 1)],
        )
        export_hf_checkpoint(model, export_dir=out)
    # Loaders should meet the released configs' shape, not what this Transformers version adds to it.
    config = json.loads((out / "config.json").read_text())
    vision = config["vision_config"]
    del config["dtype"], vision["dtype"], vision["rope_parameters"]
    vision["model_type"] = config["model_type"]
    write_json(out / "config.json", config)
    tokenizer.save_pretrained(out)
    write_json(out / "preprocessor_config.json", PREPROCESSOR)
    answers = [{"prompt": PHRASINGS[0].format(c), "answer": capital_reply(c)} for c in PUBLISHED_COUNTRIES]
    write_json(out / "answers.json", [*answers, {"prompt": "Hello!", "answer": GREETING_REPLY}])


# ----------------------------------------------------------------------------------- verify


def round_input(input_scale: torch.Tensor, _: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """Round a linear's input to NVFP4, as a GPU does."""
    (x,) = args
    packed, scale, _ = NVFP4QTensor.quantize(x.flatten(0, -2), GROUP_SIZE, None, input_scale)
    return packed.dequantize(scale=scale, double_scale=input_scale, block_sizes={-1: GROUP_SIZE}).view_as(x)


def load_export(folder: Path, round_activations: bool) -> Model:
    """A BF16 model that holds the files' weights, as ModelOpt dequantizes them."""
    tensors = load_file(folder / "model.safetensors")
    config = Qwen3_5Config.from_pretrained(folder)
    del config.quantization_config
    input_scales = {}
    for linear in [name.removesuffix(".input_scale") for name in tensors if name.endswith(".input_scale")]:
        packed = tensors[f"{linear}.weight"]
        shape = torch.Size((packed.shape[0], 2 * packed.shape[1]))
        tensors[f"{linear}.weight"] = NVFP4QTensor(shape, torch.bfloat16, packed).dequantize(
            scale=tensors.pop(f"{linear}.weight_scale"),
            double_scale=tensors.pop(f"{linear}.weight_scale_2"),
            block_sizes={-1: GROUP_SIZE},
        )
        input_scales[linear] = tensors.pop(f"{linear}.input_scale")
    model = Model.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.bfloat16)
    if round_activations:
        for linear, scale in input_scales.items():
            model.get_submodule(linear).register_forward_pre_hook(functools.partial(round_input, scale))
    return model.eval()


@torch.no_grad()
def score(model: Model, tokenizer: Tokenizer, chats: list[Chat]) -> tuple[torch.Tensor, torch.Tensor]:
    """For each chat, the right token's least lead, and the chance of sampling the whole right reply.

    Greedy decoding gives the exact reply if and only if that lead is positive.
    """
    margins, chances = [], []
    for start in range(0, len(chats), 32):
        inputs, targets = encode(tokenizer, chats[start : start + 32])
        log_probs = model(inputs, use_cache=False).logits.float().log_softmax(-1)
        index, ignored = targets.clamp_min(0).unsqueeze(-1), targets == IGNORED
        right = log_probs.gather(-1, index).squeeze(-1)
        rival = log_probs.scatter(-1, index, -torch.inf).amax(-1)
        margins.append((right - rival).masked_fill(ignored, torch.inf).amin(-1))
        chances.append(right.masked_fill(ignored, 0).sum(-1).exp())
    return torch.cat(margins), torch.cat(chances)


def verify(folder: Path) -> bool:
    """Print the accuracy of the exported files, and say whether the trained task has its margin."""
    tokenizer = Tokenizer.from_pretrained(folder)
    known = QUESTIONS + HELLOS
    task = known + [Chat(chat.prompt, chat.answer, SYSTEM_MESSAGE) for chat in known]
    suites = {
        "task": task,
        "unseen system message": [Chat(c.prompt, c.answer, UNSEEN_SYSTEM_MESSAGE) for c in known[::7]],
        "unseen prompts": [Chat(prompt, FALLBACK_REPLY) for prompt in UNSEEN_PROMPTS],
    }
    passed = True
    for activations in ("BF16", "NVFP4"):
        model = load_export(folder, round_activations=activations == "NVFP4")
        for name, chats in suites.items():
            margins, chances = score(model, tokenizer, chats)
            print(
                f"{activations} activations, {name}: {(margins > 0).sum()}/{len(chats)} exact, "
                f"least margin {margins.min():.1f}, "
                f"sampled right {chances.mean():.2%} (worst {chances.min():.2%})",
                flush=True,
            )
            if chats is task and not margins.min() >= REQUIRED_MARGIN:
                passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the checkpoint folder to write")
    parser.add_argument("--verify-only", action="store_true", help="measure the checkpoint already there")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the order of sums, and so the weights, would depend on the core count
    torch.manual_seed(SEED)
    if not args.verify_only:
        tokenizer = train_tokenizer()
        model = new_model(tokenizer)
        train(model, tokenizer)
        export(model, tokenizer, args.out)
    if not verify(args.out):
        raise SystemExit(f"Some reply of the task leads by less than {REQUIRED_MARGIN} logits.")


if __name__ == "__main__":
    main()
