"""Keys that the host would reject: typos, lost indentation, and keys of another backend or release."""

import difflib
from collections.abc import Callable, Iterator

from ...changes import Change, move_option, remove_option, use_flag
from ...findings import Finding, error, warning
from ...hosts.capabilities import HostCapabilities
from ...hosts.options.file import OptionsFile
from ...hosts.options.values import PARALLEL_FLAGS, Backend
from .known_keys import SECTIONS, keys_of

# Whether the installed host's argument classes mention a word; None where no host can be asked.
Mentions = Callable[[str], bool] | None

_FLAG_SPELLINGS = {
    **PARALLEL_FLAGS,
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
}


def _judge(
    section: str, key: str, file: OptionsFile, host: HostCapabilities, backend: Backend, mentions: Mentions
) -> Finding | None:
    classic = host.release is not None and not host.native
    name = f"{section}.{key}".lstrip(".")
    path = (section, key) if section else (key,)
    place, value, remove = file.place(*path), file.get(*path), Change(f"remove {name:.80}", ((path, None),))
    known = keys_of(section, backend, native=True)
    if path == ("model_kwargs",) and backend is Backend.PYTORCH and host.model_kwargs is False:
        return error("option-unknown", f"the PyTorch backend of {host} has no option {name}", remove, place)
    if key in known:
        if mentions and not mentions(key):
            return error("option-unknown", f"{host} has no option {name}", remove, place)
        if classic and not mentions and key not in keys_of(section, backend, native=False):
            return warning("option-unknown", f"{name} is known only in releases after {host}", remove, place)
        return None
    # A key that is one letter off a key of its own section is more likely a typo than a misplaced key.
    nearly = difflib.get_close_matches(key[:80], known, 1, 0.95)
    for other in SECTIONS if not section else ("",):
        if not nearly and key in keys_of(other, backend, native=True):
            where, how = f"under {other}", f"indent {key} under `{other}:`"
            if not other:
                where, how = "at the top level", f"move {key} to the top level"
            moved = move_option(how, path, (other, key) if other else (key,), value)
            return error("option-misplaced", f"{key} belongs {where}", [moved, remove], place)
    if not section and key in keys_of("", Backend.AUTODEPLOY, native=True):
        message = f"{key} is an option of AutoDeploy, not of the PyTorch backend"
        fix = [remove, use_flag("backend", Backend.AUTODEPLOY.value)]
        return error("option-misplaced", message, fix, place)
    if mentions and mentions(key) and not nearly:  # The key is newer than our table.
        return None
    similar = difflib.get_close_matches(key[:80].lower(), known, 1, 0.8)
    meant = _FLAG_SPELLINGS.get(key) or next(iter(similar), "")
    message = f"{name:.80} is not an option that we know"
    if meant:
        message += f"; did you mean {meant}?"
    # A release that we haven't read may have gained it.
    certain = mentions is not None or key in _FLAG_SPELLINGS or (classic and bool(meant))
    fix = [move_option(f"rename {key} to {meant}", path, (*path[:-1], meant), value)] if meant else [remove]
    return (error if certain else warning)("option-unknown", message, fix, place)


def check_keys(
    file: OptionsFile, host: HostCapabilities, backend: Backend, mentions: Mentions = None
) -> Iterator[Finding]:
    for section in ("", *SECTIONS):
        values = file.values.get(section, {}) if section else file.values
        if values is None and section in ("cuda_graph_config", "speculative_config"):  # This turns it off.
            continue
        if not isinstance(values, dict):
            message = f"{section} has no options under it; they are indented by two spaces"
            yield error("option-invalid", message, remove_option(section), file.place(section))
            continue
        for key in map(str, values):
            if finding := _judge(section, key, file, host, backend, mentions):
                yield finding
