"""`check` without a checkpoint: the installation, and what we patch in an installed host."""

import json
import platform
import subprocess
import sys
from collections.abc import Iterator

from ... import __version__, activation
from ...checkpoint.files import first_line
from ...engines.llama_cpp import llama_server
from ...engines.registration import patches_for
from ...engines.trtllm import installation
from ...findings import Finding, error, note, size, warning
from ...hosts import installed
from ...hosts.adapters.adapter import State
from ...hosts.adapters.report import describe
from ...hosts.capabilities import probe_host
from ...hosts.patching import HOST_FIX, missing
from .report import CheckReport

_MARK = "adapters:"
_IMPORT_TIME_LIMIT = 600


def _print_adapters() -> None:
    """Runs in a child process, so that only the start-up hook can have activated the adapters."""
    __import__(activation.HOST)
    rows = [[row.name, row.state.value, row.detail] for row in describe()]
    print("\n" + _MARK + json.dumps([rows, missing(patches_for(probe_host()))]))


def _ask_the_host() -> tuple[list[list[str]], list[str], str]:
    """Returns the adapters' rows, the missing symbols, and why the host can't be imported."""
    try:
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_TIME_LIMIT)
    except subprocess.TimeoutExpired as cause:
        return [], [], first_line(cause)
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            rows, lacking = json.loads(line.removeprefix(_MARK))
            return rows, lacking, ""
    return [], [], (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]


def _adapter_findings(rows: list[list[str]], lacking: list[str], failure: str) -> Iterator[Finding]:
    if lacking:
        message = f"TensorRT-LLM lacks {', '.join(lacking)}, which we patch"
        yield warning("host-unsupported", message, HOST_FIX)
    if failure:
        fix = "run `python -c 'import tensorrt_llm'` for the traceback, and install its own pinned packages"
        yield error("host-import", f"TensorRT-LLM can't be imported: {failure}", fix)
    for name, state, detail in rows:
        if state == State.CANNOT_ADAPT.value:
            message = f"{name}: {detail}"
            yield warning("adapter-failed", message, "install the Transformers that the host pins")


def check_environment(*, strict: bool) -> CheckReport:
    host, gpu, transformers = probe_host(), installed.installed_gpu(), installed.installed_transformers()
    release = host.release
    hook, patches = installation.hook_findings(needed=installation.needs_our_model(host)), patches_for(host)
    findings = list(hook)
    if release:
        rows, lacking, failure = _ask_the_host()
        findings += installation.transformers_pair(host, transformers)
        findings += _adapter_findings(rows, lacking, failure)
    else:
        rows = [[row.name, row.state.value, row.detail] for row in describe()]
        message = "TensorRT-LLM is not installed, so only llama.cpp and the embedded engine can serve"
        findings.append(note("not-checked", message))
    summary = [
        ("trtllm-qwen35", f"{__version__}, on Python {platform.python_version()}"),
        ("TensorRT-LLM", installation.describe_host(host)),
        ("Transformers", transformers or "not installed"),
        ("GPU", f"{gpu.name}, SM{gpu.sm}, {size(gpu.memory_bytes)}" if gpu else "none found"),
        ("llama.cpp", llama_server.find_program() or "not installed"),
        ("start-up hook", "NOT active" if hook else "active in a child process"),
    ]
    if release:
        summary += [
            ("adapters", "\n".join(f"{name}: {state}" for name, state, _ in rows) or "unknown"),
            ("wrapped", "\n".join(f"{p.name} ({p.scope.value}): {p.reason}" for p in patches)),
        ]
    figures = {
        "trtllm": release and release.name,
        "transformers": transformers,
        "hook_active": not hook,
        "adapters": [dict(zip(("name", "state", "detail"), row, strict=True)) for row in rows],
        "wrapped": [patch.symbol.replace(":", ".") for patch in patches],
    }
    return CheckReport(tuple(findings), tuple(summary), figures, strict)


if __name__ == "__main__":
    _print_adapters()
