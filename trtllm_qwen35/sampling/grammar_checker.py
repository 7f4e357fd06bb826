"""Tries each grammar in a child process, so that one which crashes xgrammar or takes it minutes harms no one.

Run as a program, this module is that child.
"""

import contextlib
import dataclasses
import functools
import json
import re
import sys
from importlib.util import find_spec
from typing import Any

from ..checkpoint.files import Json
from ..isolation import IsolatedError, IsolatedFunction, answer_calls
from .vocabulary import Vocabulary, VocabularySource

TIME_LIMIT_SECONDS = 10
_XGRAMMAR_LOG_PREFIX = re.compile(r"^.*\.(cc|h):\d+: (Check failed: .* is false: )?")
# With any whitespace allowed, a model may write it for ever, and xgrammar's own bound on it takes a hundred
# times the memory. So JSON has one of the three usual layouts.
_JSON_LAYOUTS: tuple[Json, ...] = ({}, {"separators": (",", ":")}, {"indent": 2})


class GrammarError(ValueError):
    pass


class GrammarChecker:
    def __init__(self, source: VocabularySource) -> None:
        self._compile = IsolatedFunction(["-m", __name__, json.dumps(dataclasses.asdict(source))])
        self._checked = functools.lru_cache(maxsize=64)(functools.partial(self._compile, TIME_LIMIT_SECONDS))

    def checked(self, format_: Json) -> str:
        """Takes the format of a structural tag, and returns the tag for `Sampling.grammar`."""
        if find_spec("xgrammar") is None:
            raise GrammarError("it needs xgrammar, which the server lacks; run `pip install xgrammar` there")
        try:
            return self._checked(json.dumps(format_))
        except IsolatedError as cause:
            reason = _XGRAMMAR_LOG_PREFIX.sub("", str(cause)).strip()
            raise GrammarError(f"xgrammar can't compile it: {reason}") from None


def enclosed(format_: Json) -> Json:
    """The format as a plain grammar. xgrammar lets only some of its formats be each other's alternatives."""
    return {"type": "enclosed", "content": format_}


def _tag(format_: Json) -> str:
    return json.dumps({"type": "structural_tag", "format": _expanded(format_)})


def _expanded(format_: Any) -> Any:
    import xgrammar

    if isinstance(format_, list):
        return [_expanded(item) for item in format_]
    if not isinstance(format_, dict):
        return format_
    if format_.get("type") == "enclosed":
        return {
            "type": "grammar",
            "grammar": str(xgrammar.Grammar.from_structural_tag(_tag(format_["content"]))),
        }
    if format_.get("type") != "json_schema":
        return {key: _expanded(value) for key, value in format_.items()}
    schema = json.dumps(format_["json_schema"])
    grammars = dict.fromkeys(
        str(xgrammar.Grammar.from_json_schema(schema, any_whitespace=False, **layout))
        for layout in _JSON_LAYOUTS
    )
    return {"type": "or", "elements": [{"type": "grammar", "grammar": grammar} for grammar in grammars]}


def _compile(compiler: Any, format_text: str) -> str:
    tag = _tag(json.loads(format_text))
    compiler.compile_structural_tag(tag)
    return tag


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # Libraries may print as they load.
        vocabulary = Vocabulary(VocabularySource(**json.loads(sys.argv[1])))
        compile_for_vocabulary = functools.partial(_compile, vocabulary.grammar_compiler)
    answer_calls(compile_for_vocabulary)
