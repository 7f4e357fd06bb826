"""Small inputs of our own, and full-size skeletons of published models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.fixtures import SHARED, edited, made
from trtllm_qwen35 import check
from trtllm_qwen35.commands.recipe import write_recipe
from trtllm_qwen35.engines.requests import RecipeRequest

CLASSIC, NATIVE = "1.2.1", "1.4.0rc1"
_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_TOOLS = "{% if tools %}Call one as <tool_call><function=name></function></tool_call>{% endif %}"
THINKING = _TOOLS + _TURNS + "<|im_start|>assistant\n<think>\n"
NOT_THINKING = THINKING + "{% if not enable_thinking %}\n</think>\n\n{% endif %}"

_MAKE_SKELETONS = """
import json, os, runpy, shutil, sys, tempfile
tool, published, cache, *names = sys.argv[1:]
for name in names:
    model, _, flag = name.partition("+")
    partial = f"{cache}/partial"
    shutil.rmtree(partial, ignore_errors=True)
    source = f"{published}/{model}"
    if flag == "fp8":
        source, flag = tempfile.mkdtemp(), ""
        shutil.copyfile(f"{published}/{model}/config.json", f"{source}/config.json")
        excluded = ["lm_head", "*in_proj_[ab]", "*conv1d", "*visual*", "mtp*"]
        labels = {"quant_algo": "FP8", "exclude_modules": excluded}
        with open(f"{source}/hf_quant_config.json", "w") as file:
            json.dump({"quantization": labels}, file)
    sys.argv = [tool, source, partial, *["--" + flag] * bool(flag)]
    runpy.run_path(tool, run_name="__main__")
    os.rename(partial, f"{cache}/{name}")
"""


def skeletons(*names):
    """Sparse checkpoints, made once under Transformers 5. `NAME+nvfp4-mlp` and `NAME+fp8` quantize."""
    tool, cache = SHARED / "tools" / "make_skeleton.py", Path(sys.prefix, "test-skeletons")
    if not tool.is_file():
        pytest.skip("../shared is absent")
    cache.mkdir(exist_ok=True)
    with FileLock(cache / "lock"):
        if missing := [name for name in names if not (cache / name).is_dir()]:
            command = [sys.executable, "-c", _MAKE_SKELETONS, tool, SHARED / "published", cache, *missing]
            subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": ""})
    return [cache / name for name in names]


def with_template(folder, template, name="dense-vlm-bf16"):
    (edited(made(name), folder) / "chat_template.jinja").write_text(template)
    return folder


def run_check(folder, options=None, scratch=None, **settings):
    """On an RTX 5090 with 1.2.1, unless told otherwise."""
    if options is not None:
        settings["config"] = scratch / "opts.yaml"
        settings["config"].write_text(options)
    return check(folder, **{"gpu": "rtx5090", "trtllm": CLASSIC, **settings})


def codes(report, severity="error"):
    return {finding.code for finding in report.findings if finding.severity == severity}


def finding(report, code):
    found = [finding for finding in report.findings if finding.code == code]
    assert found, f"no {code} in:\n{report}"
    return found[0]


def recipe_text(request, tp_size=None, **wanted):
    return write_recipe(request, RecipeRequest(gpus=tp_size, **wanted))
