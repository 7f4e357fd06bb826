"""Whether the installed TensorRT-LLM can be imported, and gets the extension."""

import subprocess
import sys
from collections.abc import Iterator

from packaging.version import Version

from ... import activation
from ...findings import Finding, error, note, warning
from ...hosts.capabilities import HostCapabilities
from ...hosts.releases import Release

_HOOK_PROBE = f"import sys; sys.exit(not sys.modules[{activation.__name__!r}].installed())"
_TRANSFORMERS_4_57_SINCE = Release.parse("1.2.0")


def transformers_pair(host: HostCapabilities, version: str | None) -> Iterator[Finding]:
    """The fix is never just to upgrade Transformers, because a host works only near its own pin."""
    found = Version(version or "0").release[:2]
    if host.transformers_5:
        pin, oldest = "5.5.4", (5, 3)
    elif host.release and host.release < _TRANSFORMERS_4_57_SINCE:
        pin, oldest = "4.57.3", (4, 56)
    else:
        pin, oldest = "4.57.3", (4, 57)
    pair, fix = f"{host} with Transformers {version}", f"pip install transformers=={pin}"
    too_new = found >= (5,) and not host.transformers_5
    if found < oldest:
        yield error("transformers-version", f"{pair} can't be imported", fix, forceable=True)
    elif too_new and host.native:
        yield warning("transformers-version", f"{pair}: this release was built for Transformers 4.57", fix)
    elif too_new:
        message = f"{pair} needs our adapters; other models may not work with it"
        yield note("transformers-version", message, fix)


def hook_findings(*, needed: bool) -> list[Finding]:
    """The hook is tried in a child, because the host's workers get the extension from the hook alone."""
    if not activation.enabled():
        message, fix = "TRTLLM_QWEN35 turns the extension off", "unset TRTLLM_QWEN35"
    elif subprocess.run([sys.executable, "-c", _HOOK_PROBE], capture_output=True).returncode:
        message = "the start-up hook does not run in a new Python process"
        fix = "install with pip into site-packages: PYTHONPATH and --target don't run .pth files"
    else:
        return []
    return [(error if needed else warning)("hook-inactive", message, fix)]


def describe_host(host: HostCapabilities) -> str:
    if host.release is None:
        return "not installed"
    return f"{host.release} ({'has its own' if host.native else 'has no'} Qwen3.5)"


def needs_our_model(host: HostCapabilities) -> bool:
    return host.release is not None and not host.native
