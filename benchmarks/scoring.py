"""Score 256 tokens against a dense NVFP4 checkpoint: our reference, and ModelOpt with Transformers.

    python benchmarks/scoring.py FOLDER

A 9B model takes 17 GiB in BF16 and 33 in float32. So the peer decodes each module's weights just before
Transformers runs it and drops them afterwards, which is the same work in less memory. It runs in both
types, since BF16 is what people use and float32 is several times faster on a CPU with no BF16 instructions.
Each run is a new process, with its imports outside the timing. Needs Transformers 5 and ModelOpt.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from timing import PeakMemory, Times, print_machine, print_ratio, print_times

from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.formats import NVFP4, PLAIN
from trtllm_qwen35.weights.reader import Reader

Scorer = Callable[[str, torch.Tensor], torch.Tensor]
PEERS = ("float32", "bfloat16")


def ours() -> Scorer:
    from trtllm_qwen35.commands.smoke.packing import pack
    from trtllm_qwen35.commands.smoke.reference import Reference

    def score(folder: str, ids: torch.Tensor) -> torch.Tensor:
        model = Reference(open_checkpoint(folder))
        return torch.cat([run[:, :1024] for run in model.logits(model.final_states(pack([ids.tolist()])))])

    return score


def peer(dtype: torch.dtype) -> Scorer:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from transformers import Qwen3_5ForCausalLM  # noqa: F401

    from trtllm_qwen35.engines.embedded.runtime.model import skeleton

    reader = Reader()

    def decoded(linear) -> torch.Tensor:
        weight = reader.read(linear.weight)
        if linear.format is PLAIN:
            return weight.to(dtype)
        scale, scale_2 = reader.read(linear.weight_scale), reader.read(linear.weight_scale_2)
        tensor = NVFP4QTensor(torch.Size((linear.rows, linear.columns)), dtype, weight)
        sizes = {-1: linear.columns // scale.shape[1]}
        return tensor.dequantize(scale=scale, double_scale=scale_2, block_sizes=sizes)

    def score(folder: str, ids: torch.Tensor) -> torch.Tensor:
        checkpoint = open_checkpoint(folder)
        model, tensors = skeleton(checkpoint.config, dtype).eval(), checkpoint.tensors
        plain = {name: reader.read(stored) for name, stored in tensors.plain.items()}
        table = plain.pop("model.embed_tokens.weight")
        model.load_state_dict({name: t.to(dtype) for name, t in plain.items()}, strict=False, assign=True)
        for name, linear in tensors.linears.items():
            module = model.get_submodule(name)
            module.forward = lambda x, linear=linear: torch.nn.functional.linear(x, decoded(linear))
        return model(inputs_embeds=table[ids[None]].to(dtype), use_cache=False).logits[0, :, :1024].float()

    return score


@torch.inference_mode()
def measure(kind: str, folder: str, tokens: int, threads: int) -> tuple[Times, int, list]:
    torch.set_num_threads(threads)
    score, times = ours() if kind == "ours" else peer(getattr(torch, kind)), Times()
    ids = torch.randint(1024, (tokens,), generator=torch.Generator().manual_seed(0))
    with PeakMemory(0.02) as memory:
        logits = times.run(lambda: score(folder, ids))
    return times, memory.peak, logits.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.folder)
    formats = {linear.format for linear in checkpoint.all_linears()}
    config = checkpoint.config
    if config.num_experts or config.tie_word_embeddings or formats - {PLAIN, NVFP4}:
        parser.error("the peer here takes a dense, untied checkpoint in NVFP4 and BF16")
    print_machine(args.threads)
    results, first = {kind: Times() for kind in ("ours", *args.peers)}, None
    for _ in range(args.repeats):
        for kind, total in results.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                times, peak, rows = pool.submit(
                    measure, kind, args.folder, args.tokens, args.threads
                ).result()
            total.wall += times.wall
            total.cpu += times.cpu
            logits = torch.tensor(rows)
            first = logits if first is None else first
            print(
                f"{kind}: {times.wall[0]:.1f} s, CPU {times.cpu[0]:.1f} s, {peak / 2**30:.2f} GiB anonymous, "
                f"logits {(logits - first).norm() / first.norm():.1e} from ours",
                flush=True,
            )
    print_times(results)
    for kind in args.peers:
        print_ratio(results, kind, "ours", "at least 3, with ours under 3 GiB")


if __name__ == "__main__":
    main()
