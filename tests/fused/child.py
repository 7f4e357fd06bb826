"""python -m tests.fused.child compare|compile ARGUMENT...: prints its findings as JSON.

Triton chooses between its interpreter and its compiler when a kernel is defined, so each needs a process.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton

from tests.fused import cases
from tests.host.rig.interpreter import round_to_bfloat16


def _error(actual, wanted):
    if not wanted.is_floating_point():
        return float(not torch.equal(actual, wanted))
    return float((actual.double() - wanted.double()).norm() / wanted.double().norm().clamp_min(1e-30))


def compare(*dtypes):
    """For each case, the largest error against the plain forms, and the kernels that really ran."""
    from triton.runtime import interpreter

    round_to_bfloat16(interpreter)
    torch.set_default_device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
    kind, found = type(cases.experts._swiglu_kernel), {}
    for name in cases.CASES:
        for dtype in dtypes:
            with mock.patch.object(kind, "run", autospec=True, side_effect=kind.run) as run:
                fused = cases.results(name, True, getattr(torch, dtype))
            plain = cases.results(name, False, getattr(torch, dtype))
            errors = torch.tensor([_error(*pair) for pair in zip(fused, plain, strict=True)])
            found[f"{name}: {dtype}"] = (
                errors.max().item(),
                sorted({call.args[0].fn.__name__ for call in run.call_args_list}),
            )
    return found


def _resources(compiled, sm):
    """Returns the registers of a thread, and the bytes that it spills, by the assembler's own report."""
    from triton.backends import nvidia

    assemblers = sorted(
        Path(nvidia.__path__[0], "bin").glob("ptxas*")
    )  # Some releases have one for Blackwell.
    assembler = assemblers[-1 if sm >= 100 else 0]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(compiled.asm["ptx"])
        file.flush()
        target = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        command = [assembler, "-v", f"--gpu-name={target}", file.name, "-o", "/dev/null"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"Used (\d+) registers", report)[1]), sum(
        map(int, re.findall(r"(\d+) bytes spill", report))
    )


def compile_all(*sms):
    """Compiles every launch of every case as Triton would on each GPU, and runs none."""
    from triton.backends.compiler import GPUTarget

    found, run, driver = {}, triton.JITFunction.run, mock.Mock()
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *args, **kwargs):
        compiled = run(kernel, *args, **kwargs | {"warmup": True})
        key = f"{name}: {kernel.fn.__name__} on SM{sm}"
        found[key] = max(found.get(key, (0, 0)), _resources(compiled, sm), key=lambda pair: pair[::-1])

    for sm, name in itertools.product(map(int, sms), cases.CASES):
        driver.get_current_device.return_value = sm  # Triton keeps a cache for each device.
        driver.get_current_target.return_value = GPUTarget("cuda", sm, 32)
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            cases.results(name, True, torch.bfloat16)
    return found


if __name__ == "__main__":
    print(json.dumps({"compare": compare, "compile": compile_all}[sys.argv[1]](*sys.argv[2:])))
