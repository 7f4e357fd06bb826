"""A fix that the product can try for itself: one change to the options, the command or the environment."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    text: str
    options: tuple[tuple[tuple[str, ...], str | None], ...] = ()
    """For each key of the options file, its new value as YAML; None removes it."""
    request: tuple[tuple[str, str | None], ...] = ()
    """New values of `backend`, `trtllm`, `reasoning_parser` or `tool_parser`."""
    switches: tuple[tuple[str, bool], ...] = ()
    converts: bool = False
    """The text is a `convert` command for the release and GPU at hand."""
    drops_vision: bool = False

    @property
    def changes_engine(self) -> bool:
        return any(name in ("backend", "trtllm") for name, _ in self.request)


def as_yaml(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def set_option(path: str, value: object) -> Change:
    """`path` is a key, with dots between sections. A string is taken for YAML."""
    key, text = tuple(path.split(".")), as_yaml(value)
    line = f"{key[-1]}: {text}"
    for section in reversed(key[:-1]):
        line = f"{section}: {{{line}}}"
    return Change(line, options=((key, text),))


def remove_option(path: str) -> Change:
    return Change(f"remove {path}", options=((tuple(path.split(".")), None),))


def move_option(text: str, old: tuple[str, ...], new: tuple[str, ...], value: object) -> Change:
    return Change(text, options=((old, None), (new, json.dumps(value, default=str))))


def use_flag(name: str, value: str | None) -> Change:
    return Change(f"--{name} {value}" if value else f"remove --{name}", request=((name, value),))


def use_release(release: object) -> Change:
    return Change(f"use TensorRT-LLM {release}", request=(("trtllm", str(release)),))


def set_switch(name: str, on: bool, effect: str) -> Change:
    return Change(f"TRTLLM_QWEN35_{name.upper()}={int(on)} ({effect})", switches=((name, on),))


def together(*changes: Change) -> Change:
    """Where two changes set the same option, the first one stands."""
    kept = [
        c for index, c in enumerate(changes) if not any(_overlap(c, earlier) for earlier in changes[:index])
    ]
    return Change(
        ", and ".join(change.text for change in kept),
        options=tuple(option for change in kept for option in change.options),
        request=tuple(field for change in kept for field in change.request),
        switches=tuple(switch for change in kept for switch in change.switches),
        converts=any(change.converts for change in kept),
        drops_vision=any(change.drops_vision for change in kept),
    )


def _overlap(one: Change, other: Change) -> bool:
    subjects = [{name for name, _ in (*c.options, *c.request, *c.switches)} for c in (one, other)]
    return one == other or bool(subjects[0] & subjects[1])


NO_SPECULATION = remove_option("speculative_config")
ON_PYTORCH, ON_LLAMA_CPP = use_flag("backend", "pytorch"), use_flag("backend", "llama.cpp")
ON_TRANSFORMERS = use_flag("backend", "transformers")
CLASSIC_RELEASE = use_release("1.2.1")
