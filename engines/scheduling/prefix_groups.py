"""Requests to score that begin alike, as trees in which each token, and each row of logits, is computed once.

A sequence runs the tokens that its parent does not have. It scores its own, and those that its descendants share.
"""

from megaroll.base.prefix_hash import Salt
from megaroll.controllers.request import Request
from megaroll.engines.scheduling.sequence import Sequence

# A family runs on one replica, and holds a seat in the batch for each member.
_MAX_MEMBERS = 32
_MAX_FORKED_TOKENS = 1024


def split(requests: list[Request], max_batch_size: int) -> list[list[Request]]:
    """Families, each in the order of its tokens. They part where neighbours have least in common."""
    keys = [(_beside_tokens(request), _fed(request)) for request in requests]
    order = sorted(range(len(requests)), key=keys.__getitem__)
    ordered = [keys[index] for index in order]
    shared = [0] * (len(order) + 1)  # with the one before
    for place in range(1, len(order)):
        if ordered[place - 1][0] == ordered[place][0]:
            shared[place] = _common_length(ordered[place - 1][1], ordered[place][1])

    families, start = [], 0
    while start < len(order):
        cut = end = start + 1
        forked_tokens = 0
        while shared[end] and end - start < min(_MAX_MEMBERS, max_batch_size):
            forked_tokens += len(ordered[end][1]) - shared[end]
            if forked_tokens > _MAX_FORKED_TOKENS:
                break
            end += 1
            if shared[end] <= shared[cut]:
                cut = end
        families.append([requests[index] for index in order[start:cut]])
        start = cut
    return families


def link(family: list[Sequence]) -> None:
    """Make each sequence but the first a fork of the one that computes the last token that it can share."""
    path = family[:1]
    for sequence in family[1:]:
        sequence.num_shared = _common_length(path[-1].tokens, sequence.tokens)
        sequence.request.num_cached_tokens = sequence.num_shared
        while path[-1].num_shared >= sequence.num_shared:
            path.pop()
        sequence.parent = path[-1]
        path[-1].forks.append(sequence)
        path.append(sequence)


def _beside_tokens(request: Request) -> tuple[int, list[Salt]]:
    """A fork runs in its parent's slot, so an adapter with equal contents and another id will not do."""
    lora = request.sampling_params.lora
    return 0 if lora is None else lora.id, request.decoding.salts


def _fed(request: Request) -> list[int]:
    return (request.prompt_tokens + (request.decoding.continuation or []))[:-1]


def _common_length(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:  # comparing slices is far quicker than a loop over tokens
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
