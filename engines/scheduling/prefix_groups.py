"""Shared-prefix groups: requests to score, as trees in which each token and each row of logits is computed once.

A sequence runs the tokens that its parent does not have. It scores its own, and those that its descendants share.
"""

from megaroll.base.prefix_hash import Salt
from megaroll.controllers.request import Request
from megaroll.engines.scheduling.sequence import Sequence

# A group runs on one replica, and takes a sequence slot of the batch for each member.
_MAX_MEMBERS = 32
_MAX_FORKED_TOKENS = 1024


def split(requests: list[Request], max_batch_size: int) -> list[list[Request]]:
    """Sort the requests by their tokens, and split them into groups where neighbours share the shortest prefix."""
    keys = [(_sharing_key(request), _input_tokens(request)) for request in requests]
    order = sorted(range(len(requests)), key=keys.__getitem__)
    ordered = [keys[index] for index in order]
    shared = [0] * (len(order) + 1)  # how many tokens each has in common with the one before
    for index in range(1, len(order)):
        if ordered[index - 1][0] == ordered[index][0]:
            shared[index] = _common_length(ordered[index - 1][1], ordered[index][1])

    groups = []
    start = 0
    while start < len(order):
        split_at = end = start + 1
        forked_tokens = 0
        while shared[end] and end - start < min(_MAX_MEMBERS, max_batch_size):
            forked_tokens += len(ordered[end][1]) - shared[end]
            if forked_tokens > _MAX_FORKED_TOKENS:
                break
            end += 1
            if shared[end] <= shared[split_at]:
                split_at = end
        groups.append([requests[index] for index in order[start:split_at]])
        start = split_at
    return groups


def link(group: list[Sequence]) -> None:
    """Make each sequence but the first a fork of the one that computes the last token that it can share."""
    path = group[:1]
    for sequence in group[1:]:
        sequence.num_shared = _common_length(path[-1].tokens, sequence.tokens)
        sequence.request.num_cached_tokens = sequence.num_shared
        while path[-1].num_shared >= sequence.num_shared:
            path.pop()
        sequence.parent = path[-1]
        path[-1].forks.append(sequence)
        path.append(sequence)


def _sharing_key(request: Request) -> tuple[int, list[Salt]]:
    """What must be equal within a group. A fork uses its parent's adapter slot, so the adapter's id must match."""
    lora = request.sampling_params.lora
    return 0 if lora is None else lora.id, request.decoding.salts


def _input_tokens(request: Request) -> list[int]:
    return (request.prompt_tokens + (request.decoding.continuation or []))[:-1]


def _common_length(first: list[int], second: list[int]) -> int:
    low = 0
    high = min(len(first), len(second))
    while low < high:  # comparing slices is far quicker than a loop over tokens
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
