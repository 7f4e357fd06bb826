"""The kernel launches in one decode step's CUDA graph, and the bytes that the step moves. It needs no GPU.

    python -m benchmarks.decode_launches [--tree FOLDER] [--checkpoints FOLDER...]

A launch is a kernel, or a torch operator that is neither a view nor an allocation. They are counted on the
host rig for SM120, in models with the depth, head ratios and formats of NVIDIA's 27B and 35B-A3B and tiny
widths. The bytes are computed from the headers of full-size checkpoints, for one sequence and without its KV
cache.
"""

import argparse
import collections
import contextlib
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import torch

from benchmarks import decode_launches  # this module, by a name that the host's process can import
from benchmarks.synthetic import write_with_mtp
from tests.host.conftest import TREES, HostProcess
from tests.host.rig.fused import Launches
from tests.host.rig.kernel import launch
from tests.host.speculation.probes import mtp, speculating
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.layout import EMBEDDING, LM_HEAD
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.formats import PLAIN
from trtllm_qwen35.hosts.gpus import parse_gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.footprint import text_model_bytes
from trtllm_qwen35.planning.plan import Plan
from trtllm_qwen35.planning.target import Target

DRAFTS = 3
NARROW = {"hidden_size": 256, "vocab_size": 512, "num_key_value_heads": 1, "linear_num_key_heads": 2}
EXPERTS = {"num_experts": 16, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
SHAPES = {
    "27B": NARROW | {"intermediate_size": 256, "num_attention_heads": 6, "linear_num_value_heads": 6},
    "35B-A3B": NARROW | EXPERTS | {"num_attention_heads": 8, "linear_num_value_heads": 4},
}
TARGETS = {("27B", 0): 900, ("27B", DRAFTS): 1100, ("35B-A3B", 0): 850, ("35B-A3B", DRAFTS): 1050}
UNFUSED = {"TRTLLM_QWEN35_FUSED": "0"}


class OpeningOurOps(Launches):
    """What our torch ops do around Humming's kernel counts too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:
            return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})


def count(folder: Path, drafts: int, env: dict[str, str]) -> collections.Counter[str]:
    """In the host's process."""
    import humming.ops

    options = {"max_batch_size": 1, "max_seq_len": 32, "cuda_graph_config": {"batch_sizes": [1]}}
    options |= {"dtype": "auto", "skip_tokenizer_init": True, "env": env}
    with speculating(folder, mtp(drafts) if drafts else None, **options) as llm:
        *_, graph = llm._executor.engine.model_engine.cuda_graph_runner.graphs.values()
        one_kernel = mock.patch.object(
            humming.ops, "humming_gemm", launch("humming")(humming.ops.humming_gemm)
        )
        with one_kernel, torch.inference_mode(), OpeningOurOps() as counter:
            for function, args, kwargs, _ in graph.calls:
                function(*args, **kwargs)
    return counter.counts


def step_bytes(plan: Plan, drafts: int, is_fused: bool) -> dict[str, float]:
    """Each token is taken to choose its experts at random."""
    sizes, config = text_model_bytes(plan), plan.checkpoint.config
    for module in plan.modules:
        is_draft = module.name.startswith("mtp.")
        if module.is_experts:
            unused = 1 - config.num_experts_per_tok / config.num_experts
            sizes[module.name] *= 1 - unused ** (1 if is_draft else 1 + drafts)
        elif is_draft and is_fused and module.runs_as is PLAIN:
            sizes[module.name] *= (1 + 2 / 128) / 2  # INT8, with a 16-bit scale for 128 columns.
    head = sum(nbytes for name, nbytes in sizes.items() if name.startswith("mtp."))
    return {
        "weights": sum(sizes.values()) - head - sizes[EMBEDDING],
        "state": plan.state.nbytes * (3 if drafts else 2),
        "MTP head": drafts * head,
        "lm_head for drafts": drafts * sizes[LM_HEAD],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tree", type=Path, default=TREES[-1] if TREES else None)
    parser.add_argument("--checkpoints", type=Path, nargs="*", default=[])
    arguments = parser.parse_args()
    for folder in arguments.checkpoints:
        checkpoint = dataclasses.replace(open_checkpoint(folder), headers_only=True)
        for drafts, is_fused in ((0, True), (DRAFTS, False), (DRAFTS, True)):
            options = Options(speculation="MTP" if drafts else None, draft_tokens=drafts)
            plan = make_plan(checkpoint, Target(Backend.PYTORCH, parse_gpu("rtx5090"), options))
            parts = step_bytes(plan, drafts, is_fused)
            listed = ", ".join(f"{nbytes / 2**30:.2f} {name}" for name, nbytes in parts.items() if nbytes)
            print(
                f"{folder.name}, {drafts} drafts, fused {is_fused}: {sum(parts.values()) / 2**30:.2f} "
                f"GiB ({listed})"
            )
    with contextlib.redirect_stdout(None):
        host = HostProcess(arguments.tree, env={"HOST_RIG_CAPTURABLE": 1, "HOST_RIG_SM": 120}, timeout=1800)
    with tempfile.TemporaryDirectory() as scratch, host:
        folders = {
            model: write_with_mtp(model, Path(scratch, model), **shape) for model, shape in SHAPES.items()
        }
        for (model, drafts), target in TARGETS.items():
            with contextlib.redirect_stdout(None):
                unfused, fused = (
                    host.call(decode_launches.count, folders[model], drafts, env) for env in (UNFUSED, {})
                )
            print(
                f"{model}, {drafts} drafts: {fused.total()} launches, {unfused.total()} unfused; "
                f"target {target}"
            )
            print("   ", ", ".join(f"{number} {name}" for name, number in fused.most_common(14)), flush=True)


if __name__ == "__main__":
    main()
