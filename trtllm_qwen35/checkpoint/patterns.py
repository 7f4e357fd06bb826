"""Matching module names against lists from a checkpoint's files, in bounded time."""

import importlib
import time
from collections.abc import Iterable, Sequence

from ..findings import refusal
from .names import canonical, standard

BUDGET_SECONDS = 2.0
_LONGEST = 1000


class Matcher:
    """A list holds names, parts of names such as `mlp.gate`, and regular expressions after `re:`.

    An expression can be written to run for ever. These only inform, so one that is invalid matches
    nothing, and none matches once a checkpoint's expressions have used up their processor time.
    """

    def __init__(self) -> None:
        self._seconds_left = BUDGET_SECONDS
        self._split: dict[int, tuple[Sequence[str], frozenset[str], list[str]]] = {}

    def matches(self, entries: Sequence[str], name: str) -> bool:
        """`name` is canonical; the entries may be written for either prefix."""
        if id(entries) not in self._split:  # hashing a long list for each name would be the slow part
            plain = [entry.strip(".") for entry in entries if not entry.startswith("re:")]
            expressions = [entry[3:] for entry in entries if entry.startswith("re:")]
            self._split[id(entries)] = (entries, frozenset((*plain, *map(canonical, plain))), expressions)
        _, names, expressions = self._split[id(entries)]
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts), 0, -1) for i in range(j))
        if names and any(run in names for run in runs if run != "model"):
            return True
        spellings = (name, standard(name, nested=True))
        return any(self._match(expression, text) for expression in expressions for text in spellings)

    def _match(self, expression: str, text: str) -> bool:
        # Counted repeats are expanded when compiling, which no timeout covers.
        if self._seconds_left <= 0 or len(expression) > _LONGEST or "{" in expression:
            return False
        regex = importlib.import_module("regex")  # Transformers brings it. Unlike `re`, it can be stopped.
        start = time.thread_time()
        try:
            return regex.match(expression, text, timeout=self._seconds_left) is not None
        except TimeoutError:
            self._seconds_left = 0
            return False
        except (regex.error, RecursionError, ValueError, KeyError):
            return False
        finally:
            self._seconds_left -= time.thread_time() - start


def first_match(keys: Iterable[str], module: str) -> str | None:
    """Returns the first key that, as a regex, matches the end of `module`, as in PEFT's `alpha_pattern`."""
    regex = importlib.import_module("regex")
    for key in keys:
        try:
            if len(key) > _LONGEST or "{" in key:
                raise ValueError("it is too long, or has a counted repeat")
            if regex.match(rf"(.*\.)?({key})$", module, timeout=BUDGET_SECONDS):
                return key
        except (regex.error, TimeoutError, RecursionError, ValueError) as cause:
            message = f"the pattern {key!r:.80} can't be matched: {cause}"
            raise refusal("adapter-invalid", message, "name the modules in alpha_pattern plainly") from None
    return None
