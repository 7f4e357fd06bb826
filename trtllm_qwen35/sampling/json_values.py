"""Regular expressions for JSON's numbers and strings, in the place of xgrammar's own.

The host's xgrammar 0.1.25 can't write `-0.5`, and gets the ranges of fractions wrong. Every release forbids
escapes in a string that has a length, and lets a pattern write a bare quote.
"""

import functools
import json
import re
import sys
from decimal import Decimal
from typing import NamedTuple

from ..checkpoint.files import Json

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt])'
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_ATOM = re.compile(r'\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|\[\^?(?:\\.|[^\]])*\]|[."\n\t^$]', re.S)
_ESCAPED = '"\\\b\f\n\r\t'


class _Bound(NamedTuple):
    value: Decimal
    exclusive: bool


def _either(patterns: list[str | None]) -> str | None:
    possible = [pattern for pattern in patterns if pattern is not None]
    return f"({'|'.join(possible)})" if possible else None


def _digits(
    low: str | None, high: str | None, whole: int, ends: tuple[bool, bool], fraction: bool
) -> str | None:
    """Matches the rest of a number, of which `whole` digits come before the point; -1 once it has passed.

    `low` and `high` are the rest of each bound's digits, while the number has equalled that bound so far.
    `ends` says whether the number may equal each of them.
    """
    low = None if low == "" and ends[0] else low
    if low is None and high is None:
        return "[0-9]*" if whole < 0 else f"[0-9]{{{whole}}}" + r"(\.[0-9]+)?" * fraction
    if whole < 0 and not low and not high:
        if high is None:
            return "0*[1-9][0-9]*"
        return "0*" if low is None and ends[1] else None
    first, last = int((low or "0")[0]), 9 if high is None else int((high or "0")[0])
    options: list[str | None] = []
    for digit in range(first, last + 1) if whole > 0 or fraction else ():
        lower = low[1:] if low is not None and digit == first else None
        upper = high[1:] if high is not None and digit == last else None
        rest = _digits(lower, upper, max(whole - 1, -1), ends, fraction)
        options.append(None if rest is None else r"\." * (whole == 0) + f"{digit}{rest}")
    more = _either(options)
    if whole <= 0 and low is None and (high or ends[1]):
        return f"{more}?" if more else ""
    return more


def _magnitudes(low: _Bound, high: _Bound | None, fraction: bool) -> str | None:
    """Matches the numbers between two bounds that are not negative, without a sign or an exponent."""
    if high and high.value < low.value:
        return None
    ends, options = (not low.exclusive, not (high and high.exclusive)), []
    lowest, highest = (f"{abs(bound.value):f}".replace(".", "").rstrip("0") for bound in (low, high or low))
    shortest, longest = (len(str(int(bound.value))) for bound in (low, high or low))
    if high and shortest == longest:
        return _digits(lowest, highest, shortest, ends, fraction)
    options.append(_digits(lowest, None, shortest, ends, fraction))
    if not high or longest > shortest + 1:
        options.append(f"[1-9][0-9]{{{shortest},{longest - 2 if high else ''}}}" + r"(\.[0-9]+)?" * fraction)
    if high:
        options.append(_digits("1", highest, longest, (True, ends[1]), fraction))
    return _either(options)


def number_pattern(schema: Json) -> str:
    def bounds(*keys: str) -> list[_Bound]:
        return [_Bound(Decimal(str(schema[key])), key != keys[0]) for key in keys if key in schema]

    low = max(bounds(*BOUNDS[:2]), default=None)
    high = min(bounds(*BOUNDS[2:]), key=lambda bound: (bound.value, not bound.exclusive), default=None)
    fraction, zero = schema["type"] == "number", Decimal(0)
    positive = _magnitudes(max(low or _Bound(zero, False), _Bound(zero, False)), high, fraction)
    nearest, furthest = (bound and _Bound(-bound.value, bound.exclusive) for bound in (high, low))
    negative = _magnitudes(max(nearest or _Bound(zero, True), _Bound(zero, True)), furthest, fraction)
    if pattern := _either([positive, negative and f"-{negative}"]):
        return pattern
    raise ValueError("no number lies between the schema's minimum and maximum")


def _whole(pattern: str) -> str:
    """A pattern that is anchored at one end only is a prefix or a suffix. Any other must match the whole."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$")
    if starts == ends or "|" in re.sub(r"\(.*\)", "", pattern):
        return pattern
    return rf"{pattern}[\s\S]*" if starts else rf"[\s\S]*{pattern}"


@functools.cache
def _every_character() -> str:
    return "".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)


@functools.lru_cache(maxsize=256)
def _character_class(atom: str) -> str | None:
    """A class that reaches beyond ASCII is negated, since xgrammar 0.1.25 misreads wide ranges."""
    is_negated = re.fullmatch(atom, chr(sys.maxunicode), re.ASCII) is not None
    runs = re.findall(
        f"(?:(?!{atom}).)+" if is_negated else f"(?:{atom})+", _every_character(), re.ASCII | re.S
    )
    ranges = "".join(rf"\u{{{ord(run[0]):x}}}-\u{{{ord(run[-1]):x}}}" for run in runs)
    return f"[{'^' * is_negated}{ranges}]" if runs else None


def _rewritten(escaped: bool, match: re.Match[str]) -> str:
    if match[0] in "^$":
        return ""
    atom, unwritable = r"[^\n]" if match[0] == "." else match[0], r'["\\\x00-\x1f]' if escaped else r"\x00"
    escapes = [json.dumps(one)[1:-1] for one in _ESCAPED if escaped and re.fullmatch(atom, one, re.ASCII)]
    options = [
        _character_class(f"(?!{unwritable}){atom}"),
        *(escape.replace("\\", r"\\") for escape in escapes),
    ]
    return _either(options) or match[0]


def string_pattern(pattern: str, *, escaped: bool) -> str:
    """Matches the strings that a schema's `pattern` does. With `escaped`, they are as JSON writes them."""
    return _ATOM.sub(functools.partial(_rewritten, escaped), _whole(pattern))
