"""`python -m tests.check.shipped` writes configs/ with `recipe`, from skeletons of the published models."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.fixtures import REPOSITORY, SHARED
from trtllm_qwen35.checkpoint import read_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.recipe import recipe_for
from trtllm_qwen35.engines.requests import Goal, RecipeRequest, ServingRequest
from trtllm_qwen35.engines.selection import select_engine
from trtllm_qwen35.hosts.capabilities import capabilities_of
from trtllm_qwen35.hosts.gpus import parse_gpu
from trtllm_qwen35.hosts.options.values import Backend
from trtllm_qwen35.hosts.releases import Release
from trtllm_qwen35.planning.target import Target

from .support import CLASSIC, skeletons


class Shipped(NamedTuple):
    skeleton: str
    gpu: str | None
    request: RecipeRequest = RecipeRequest()
    backend: str = "pytorch"
    trtllm: str = CLASSIC


NINE_B, TWENTY_SEVEN_B = "Qwen3.5-9B+nvfp4-mlp", "nvidia-Qwen3.6-27B-NVFP4"
THIRTY_FIVE_B = "nvidia-Qwen3.6-35B-A3B-NVFP4"
SHIPPED = {
    "local-pytorch": Shipped(NINE_B, None),
    "local-autodeploy": Shipped(NINE_B, None, backend="_autodeploy"),
    "9b-nvfp4-rtx5080": Shipped(NINE_B, "rtx5080"),
    "9b-nvfp4-rtx5090": Shipped(NINE_B, "rtx5090"),
    "9b-nvfp4-rtx5090-autodeploy": Shipped(NINE_B, "rtx5090", backend="_autodeploy"),
    "27b-nvfp4-rtx5090": Shipped(TWENTY_SEVEN_B, "rtx5090"),
    "27b-nvfp4-rtx5090-mtp": Shipped(TWENTY_SEVEN_B, "rtx5090", RecipeRequest(Goal.LATENCY)),
    "27b-nvfp4-rtx5090-latest": Shipped(
        TWENTY_SEVEN_B, "rtx5090", RecipeRequest(Goal.LATENCY), trtllm="latest"
    ),
    "27b-nvfp4-rtxpro6000": Shipped(TWENTY_SEVEN_B, "rtxpro6000"),
    "27b-fp8-h100": Shipped("Qwen3.5-27B+fp8", "h100"),
    "35b-a3b-nvfp4-rtx5090": Shipped(THIRTY_FIVE_B, "rtx5090"),
    "35b-a3b-nvfp4-rtx5090-eagle3": Shipped(
        THIRTY_FIVE_B, "rtx5090", RecipeRequest(Goal.LATENCY, eagle3="OWNER/DRAFT")
    ),
    "35b-a3b-nvfp4-rtx5090-latest": Shipped(
        THIRTY_FIVE_B, "rtx5090", RecipeRequest(Goal.LATENCY), trtllm="latest"
    ),
    "35b-a3b-nvfp4-dgxspark": Shipped(THIRTY_FIVE_B, "dgxspark"),
    "122b-a10b-nvfp4-b200": Shipped("nvidia-Qwen3.5-122B-A10B-NVFP4", "b200", RecipeRequest(Goal.THROUGHPUT)),
    "397b-a17b-nvfp4-b200": Shipped(
        "nvidia-Qwen3.5-397B-A17B-NVFP4", "b200", RecipeRequest(Goal.THROUGHPUT, 4)
    ),
}


def generated(name):
    """The skeleton gets a tokenizer and the released template, as the model on the Hub has them."""
    skeleton, gpu, request, backend, trtllm = SHIPPED[name]
    source = skeleton.replace("nvidia-", "nvidia/") if skeleton.startswith("nvidia") else "CKPT"
    host = capabilities_of(Release.parse(trtllm))
    target = Target(Backend(backend), gpu and parse_gpu(gpu), host=host)
    with tempfile.TemporaryDirectory() as scratch:
        for file in (*skeletons(skeleton)[0].iterdir(), EXAMPLE_MODEL / "tokenizer.json"):
            Path(scratch, file.name).symlink_to(file)
        template = SHARED / "published" / "chat-templates" / "qwen3_5_think.jinja"
        shutil.copyfile(template, Path(scratch, "chat_template.jinja"))
        return recipe_for(
            ServingRequest(source, backend, gpu, trtllm),
            read_checkpoint(Path(scratch), sizes={}),
            select_engine(target).tuner(target, request),
        )


if __name__ == "__main__":
    for name in SHIPPED:
        (REPOSITORY / "configs" / f"{name}.yaml").write_text(generated(name))
