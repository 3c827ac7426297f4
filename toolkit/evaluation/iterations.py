"""Which iterations of a run to evaluate."""

import re
from dataclasses import dataclass

from megaroll.base.errors import InvalidInputError

Iteration = int | str | None  # a step, "release", or None for a model that has no iterations

_END = 10**18
_RANGE = re.compile(r"([0-9]{1,18})?-([0-9]{1,18})?(?::([0-9]{1,18}))?")


@dataclass(frozen=True)
class Selection:
    named: tuple[int | str, ...] = ()
    ranges: tuple[range, ...] = ()
    everything: bool = False

    @classmethod
    def parse(cls, text: str) -> "Selection":
        """`all`, or a list of numbers, `release`, and ranges that include their ends: `100,500-2000:500,9000-`."""
        named, ranges = list[int | str](), list[range]()
        items = [item.lower().replace(" ", "") for item in text.split(",")]
        for item in items:
            if re.fullmatch(r"[0-9]{1,18}|release", item):
                named.append(item if item == "release" else int(item))
            elif steps := _range(item):
                ranges.append(steps)
            elif item != "all":
                raise InvalidInputError(
                    f"--iterations takes all, or numbers and ranges such as 100,500-2000:500, not {item!r:.60}."
                )
        return cls(tuple(named), tuple(ranges), "all" in items)

    def __contains__(self, iteration: Iteration) -> bool:
        in_range = isinstance(iteration, int) and any(iteration in each for each in self.ranges)
        return self.everything or iteration in self.named or in_range

    @property
    def last(self) -> int:
        """Once training is past this step, nothing more can be selected."""
        steps = [step for step in self.named if isinstance(step, int)] + [each[-1] for each in self.ranges]
        return _END if self.everything else max(steps, default=-1)


def order(iteration: Iteration) -> int:
    return iteration if isinstance(iteration, int) else -1


def label(iteration: Iteration) -> str:
    return "model" if iteration is None else str(iteration)


def _range(text: str) -> range | None:
    if (found := _RANGE.fullmatch(text)) is None or not (step := int(found[3] or 1)):
        return None
    return range(int(found[1] or 0), int(found[2]) + 1 if found[2] else _END, step)
