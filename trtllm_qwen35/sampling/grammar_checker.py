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

from ..checkpoint.files import Json
from ..isolation import IsolatedError, IsolatedFunction, answer_calls
from .grammar_formats import structural_tag
from .length_limits import byte_compiler
from .settings import Grammar
from .vocabulary import Vocabulary, VocabularySource

TIME_LIMIT_SECONDS = 10
_XGRAMMAR_LOG_PREFIX = re.compile(r"^.*\.(cc|h):\d+: (Check failed: .* is false: )?")


class GrammarError(ValueError):
    pass


class GrammarChecker:
    def __init__(self, source: VocabularySource) -> None:
        self._compile = IsolatedFunction(["-m", __name__, json.dumps(dataclasses.asdict(source))])
        self._checked = functools.lru_cache(maxsize=64)(functools.partial(self._compile, TIME_LIMIT_SECONDS))

    def checked(self, format_: Json) -> Grammar:
        """Takes the format of a structural tag."""
        if find_spec("xgrammar") is None:
            raise GrammarError("it needs xgrammar, which the server lacks; run `pip install xgrammar` there")
        try:
            return Grammar(*self._checked(json.dumps(format_)))
        except IsolatedError as cause:
            reason = _XGRAMMAR_LOG_PREFIX.sub("", str(cause)).strip()
            raise GrammarError(f"xgrammar can't compile it: {reason}") from None


def _compile(vocabulary: Vocabulary, format_text: str) -> Grammar:
    tag, limited = (structural_tag(json.loads(format_text), limits) for limits in (False, True))
    vocabulary.grammar_compiler.compile_structural_tag(tag)
    if limited == tag:
        return Grammar(tag)
    byte_compiler().compile_structural_tag(limited)
    return Grammar(tag, limited)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # Libraries may print as they load.
        vocabulary = Vocabulary(VocabularySource(**json.loads(sys.argv[1])))
        compile_for_vocabulary = functools.partial(_compile, vocabulary)
        _ = vocabulary.grammar_compiler
    answer_calls(compile_for_vocabulary)
