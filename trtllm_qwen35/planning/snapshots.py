"""The size of the pool that holds snapshots of the recurrent state, in the CPU's memory."""

from .plan import Plan

DEFAULT_POOL_BYTES = 4 << 30
_DEFAULT_SNAPSHOTS = 64


def pool_slabs(plan: Plan) -> list[int]:
    """Returns how many snapshots each of a rank's allocations holds.

    torch rounds a pinned allocation up to a power of two, so the pool is made of such sizes.
    """
    each, chosen = max(plan.state.nbytes, 1), plan.target.switches.snapshot_gib
    budget = (DEFAULT_POOL_BYTES if chosen is None else int(chosen * 2**30)) // plan.target.options.tp_size
    if chosen is None:
        budget = min(budget, 1 << (_DEFAULT_SNAPSHOTS * each - 1).bit_length())
    sizes = (budget & 1 << bit for bit in reversed(range(budget.bit_length())))
    return [size // each for size in sizes if size >= each]
