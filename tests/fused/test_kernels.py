"""Each Triton kernel against its plain form, and through the compilers that the hosts pin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures import REPOSITORY

slow = pytest.mark.slow
KERNELS = {
    f"_{name}_kernel"
    for name in (
        *("convolve", "delta_rule", "commit", "prepare", "gate"),
        *("route", "swiglu", "combine", "adjust", "choose", "accept"),
    )
}
# A 16-bit result may be rounded to its other neighbour, now and then.
LIMITS = {"float32": 1e-6, "float16": 2e-4, "bfloat16": 1e-3}


def in_a_child(*arguments, **variables):
    command = [sys.executable, "-m", "tests.fused.child", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | variables))


def assert_agreement(found, dtype):
    for name, (error, _) in found.items():
        assert error < LIMITS["bfloat16" if "16-bit state" in name else dtype], name
    assert {kernel for _, ran in found.values() for kernel in ran} == KERNELS


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float32", marks=slow), pytest.param("float16", marks=slow)]
)
def test_in_the_interpreter_each_kernel_gives_what_its_plain_form_does(dtype):
    assert_agreement(in_a_child("compare", dtype, TRITON_INTERPRET="1"), dtype)


@slow
@pytest.mark.parametrize("release", ["3.3.1", "3.5.1"])
def test_each_compiles_for_every_gpu_without_spills(release, tmp_path):
    overlay = Path(sys.prefix, "overlays", f"triton-{release}")
    assert overlay.is_dir(), "run make test-full-core"
    found = in_a_child(
        "compile", 80, 89, 90, 100, 120, PYTHONPATH=str(overlay), TRITON_CACHE_DIR=str(tmp_path)
    )
    assert {name.split()[-3] for name in found} == KERNELS
    assert not {name: spilled for name, (_, spilled) in found.items() if spilled}
