"""The answer in a model's text, and whether it is the expected one."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from megaroll.evaluation import math_verifier

# 1,234.5 or .5 or 1e-3, perhaps signed, in dollars, or over a whole number. The minus of 3-4 is no sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<denominator>0*[1-9]\d*))?",
    re.ASCII,
)
_HASHES = re.compile(r"#{4,}([^\n]*)")
_BRACES = re.compile(r"\\boxed ?\{|\\.|[{}]")
_HEADING = re.compile(r"[\s*]*(?:[^\W\d]|\d+[.:)]\s+\S)")  # as in "Step 1" or "2. Add"
_NOTATION = re.compile(r"\\[a-zA-Z,!]|\{,\}|[\^√π²³]")
_ANSWER_HEADING = re.compile(r"[\s*]*(?:the |final )*answer(?: is)?[\s:*$\\-]*\d", re.IGNORECASE)
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(\d+)\}\{(\d+)\}")  # after a digit, it is part of a mixed number
# Mathematics without LaTeX, whose last number is not its value: 1+3, 2x, x+3, x > 3, sqrt(2), (1, 2) or 3:4.
_EXPRESSION = re.compile(
    r"\d\s*[-+*!]|\d[a-z]\b|\b[a-zA-Z]\s*(?:[-+*/]|[<>≤≥≠]=?\s*-?)\s*\d|[a-z]\(\d"
    r"|\d\s*(?:,(?!\d{3}(?!\d))|[;:]|or|and)\s*-?\d"
)
_MAX_DIGITS = 1000


class Verdict(NamedTuple):
    is_right: bool
    vote: str | None  # equal for equal answers; None if the text gives none
    timed_out: bool = False


def final_answer(text: str) -> str:
    """What follows the last `####` on its line, or stands in the last `\\boxed{}`; else the whole text."""
    return (_marked(text, skips_headings=False) or text).strip()


def normalized(text: str) -> str:
    """The form in which final answers must be equal: letter case, spacing and a closing full stop do not count."""
    return " ".join(final_answer(text).split()).removesuffix(".").casefold()


def exact_verdict(text: str, answers: Sequence[str]) -> Verdict:
    found = normalized(text)
    return Verdict(found in map(normalized, answers), found or None)


def math_verdict(text: str, answers: Sequence[str]) -> Verdict:
    """Plain numbers are compared here, exactly: math-verify rounds to six places, and misreads 1e-3 and -$5."""
    marked = _marked(text, skips_headings=True)
    number = None if marked is None else as_number(marked)
    if number is None and not _NOTATION.search(marked or _last_line_with_mathematics(text)):
        is_numeric = all(as_number(answer) is not None for answer in answers)
        is_expression = marked is not None and _EXPRESSION.search(marked)
        if is_numeric and not is_expression and (number := last_number(marked or text)) is None:
            return Verdict(False, None)
    expected = [as_number(answer) for answer in answers]
    if number is not None and (number in expected or None not in expected):
        return Verdict(number in expected, str(number))
    if not text.strip():
        return Verdict(False, None)
    candidate = text if marked is None else f"\\boxed{{{marked if number is None else number}}}"
    golds = [
        final_answer(given) if value is None else str(value) for given, value in zip(answers, expected, strict=True)
    ]
    found = math_verifier.verify(candidate, golds)
    return Verdict(False, None, timed_out=True) if found is None else Verdict(*found)


def has_notation(answer: str) -> bool:
    return _NOTATION.search(final_answer(answer)) is not None


def last_number(text: str) -> Fraction | None:
    found = list(_NUMBER.finditer(_FRACTION.sub(r"\1/\2", _marked(text, skips_headings=True) or text)))
    return _value(found[-1]) if found else None


def as_number(text: str) -> Fraction | None:
    """The value of a final answer that is a number and nothing else."""
    found = _NUMBER.fullmatch(_FRACTION.sub(r"\1/\2", final_answer(text)).lstrip("$€£+ ").rstrip("$€£%. "))
    return _value(found) if found else None


def pass_at(k: int, num_samples: int, num_right: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(num_samples - num_right, k) / math.comb(num_samples, k)


def majority(verdicts: Sequence[Verdict]) -> float:
    """The chance that the commonest answer is right, if a tie is drawn by lot. All right answers count as one."""
    num_right = sum(verdict.is_right for verdict in verdicts)
    wrong = Counter(verdict.vote for verdict in verdicts if not verdict.is_right and verdict.vote is not None).values()
    if num_right < max(wrong, default=1):
        return 0.0
    return 1 / (1 + sum(count == num_right for count in wrong))


def _marked(text: str, skips_headings: bool) -> str | None:
    marks = {}  # by where each ends
    length = len(text.rstrip())
    for found in _HASHES.finditer(text):
        is_heading = found.end() < length and _HEADING.match(found[1]) and not _ANSWER_HEADING.match(found[1])
        if not (skips_headings and is_heading):
            marks[found.end()] = found[1]
    opened: list[re.Match[str]] = []
    last_box = None
    for brace in _BRACES.finditer(text):
        if brace[0] == "{" or brace[0].startswith("\\boxed"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())[0] != "{" and brace.start() > start.end():
            last_box = start.end(), brace.start()
    if last_box is not None:
        marks[last_box[1]] = text[slice(*last_box)]
    return next((marks[end] for end in sorted(marks, reverse=True) if marks[end].strip()), None)


def _last_line_with_mathematics(text: str) -> str:
    return next((line for line in reversed(text.split("\n")) if re.search(r"\d", line) or _NOTATION.search(line)), "")


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS:
        return None
    value = Fraction(found["digits"].replace(",", "") + (found["exponent"] or "")) / int(found["denominator"] or 1)
    return -value if found["sign"] else value
