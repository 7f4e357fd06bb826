"""Which drafts a native host undoes, and what its server ignores while it speculates."""

from collections.abc import Iterator

from ....changes import CLASSIC_RELEASE, NO_SPECULATION, Change, set_option, use_release
from ....findings import Finding, error, note, warning
from ....hosts.capabilities import SINCE
from ....hosts.options.values import SAVE_STATE
from ....planning.plan import Plan
from ...trtllm.checks.speculation import mtp_head
from ...trtllm.request_options import ignored_fields

NATIVE_DRAFTS = ("MTP", "DFlash", "Eagle", "Eagle3")
"""Each `decoding_type` after whose rejected drafts a native host restores the recurrent state."""


def _needs(
    capability: str, has: bool | None, fault: str, way_out: Change = NO_SPECULATION
) -> Iterator[Finding]:
    fix = [way_out, use_release(SINCE[capability])]
    if has is None:
        yield warning("speculation-unsupported", f"this host may {fault}; {SINCE[capability].doubt}", fix)
    elif not has:
        yield error("speculation-unsupported", f"this host would {fault}", fix, forceable=True)


def _eagle3(plan: Plan) -> Iterator[Finding]:
    host = plan.target.host
    yield from _needs("eagle3", host.eagle3, "keep a rejected EAGLE3 draft in the recurrent state")
    if not plan.target.options.attention_dp:
        fault = "fail while it sizes the cache for an EAGLE3 draft without attention DP"
        way_out = set_option("enable_attention_dp", True) if host.eagle3 else NO_SPECULATION
        yield from _needs("eagle3_without_attention_dp", host.eagle3_without_attention_dp, fault, way_out)


def native_drafting(plan: Plan) -> Iterator[Finding]:
    host, kind = plan.target.host, plan.target.options.speculation
    if kind in (None, SAVE_STATE):
        return
    if kind not in NATIVE_DRAFTS:
        message = f"this host is not known to undo recurrent state after a rejected {kind} draft"
        yield error("speculation-unsupported", message, NO_SPECULATION, forceable=True)
    elif kind == "MTP" and not host.mtp:
        yield error(
            "speculation-unsupported",
            f"{host} has no MTP for Qwen3.5",
            [NO_SPECULATION, use_release(SINCE["mtp"]), CLASSIC_RELEASE],
        )
    elif kind == "MTP":
        yield from mtp_head(plan)
    else:
        if kind == "DFlash":
            yield from _needs("dflash", host.dflash, "keep a rejected DFlash draft in the recurrent state")
        else:
            yield from _eagle3(plan)
        yield note("not-checked", "the draft model was not read, and its memory is not counted")


def ignored_request_fields(plan: Plan) -> Iterator[Finding]:
    if ignored := list(ignored_fields(plan.target)):
        message = f"with speculation, this host's server ignores {' and '.join(ignored)}"
        yield warning("fields-ignored", message, NO_SPECULATION)
