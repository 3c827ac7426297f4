"""Whether a generated answer is the expected one."""

import math
import re
from fractions import Fraction

# 1,234.5 or .5 or 1e-3, perhaps signed, in dollars, or over a whole number. The minus of 3-4 is no sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<denominator>0*[1-9]\d*))?",
    re.ASCII,
)
_MARKED = re.compile(r"####(?P<hashes>[^\n]*)|\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_DIGITS = 1000


def final_answer(text: str) -> str:
    """What follows the last `####` on its line, or stands in the last `\\boxed{}`; else the whole text."""
    marked = [found["hashes"] or found["boxed"] for found in _MARKED.finditer(text)]
    return next((each for each in reversed(marked) if each and each.strip()), text).strip()


def normalized(text: str) -> str:
    """The form in which final answers must be equal: letter case, spacing and a closing full stop do not count."""
    return " ".join(final_answer(text).split()).removesuffix(".").casefold()


def last_number(text: str) -> Fraction | None:
    found = list(_NUMBER.finditer(_plain(text)))
    return _value(found[-1]) if found else None


def as_number(text: str) -> Fraction | None:
    """The value of a final answer that is a number and nothing else."""
    found = _NUMBER.fullmatch(_plain(text).lstrip("$€£+ ").rstrip("$€£%. "))
    return _value(found) if found else None


def pass_at(k: int, num_samples: int, num_right: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(num_samples - num_right, k) / math.comb(num_samples, k)


def _plain(text: str) -> str:
    return _FRACTION.sub(r"\1/\2", final_answer(text))


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS:
        return None
    value = Fraction(found["digits"].replace(",", "") + (found["exponent"] or "")) / int(found["denominator"] or 1)
    return -value if found["sign"] else value
