"""Checks that the ranks have made the same call, so that a mismatch raises on all of them and none hangs."""

import hashlib
from collections.abc import Callable, Hashable
from typing import TypeVar

from megaroll.base.errors import RankError
from megaroll.engines.frontend.intake import Intake, RequestGroup
from megaroll.models.parallel.ranks import Ranks

T = TypeVar("T", bound=Hashable)
MakeRequests = Callable[[], list[RequestGroup]]


def make_on_all_ranks(make: MakeRequests, intake: Intake, ranks: Ranks, peers: list[int]) -> list[RequestGroup]:
    """Call `make`, and raise on every rank that takes part if it raises on one, or if `peers` differ in its result."""
    participants = _participants(ranks, peers)
    if len(participants) == 1:
        return make()
    with intake.counters_restored_on_error():
        with ranks.together(participants):
            groups = make()
        require_equal(ranks, peers, _fingerprint(groups), "prompts and parameters")
    return groups


def require_equal(ranks: Ranks, peers: list[int], value: T, what: str) -> list[T]:
    """Raise unless `value` is equal on all `peers`. Returns the values of all ranks that take part.

    Replicas that share experts with them take part too. Those may have other values, but raise along with them.
    """
    reports = ranks.exchange(_participants(ranks, peers), (peers[0], value))
    if len(set(reports)) > len({first_peer for first_peer, _ in reports}):
        raise RankError(f"The ranks made different calls; pass the same {what} on every rank.")
    return [value for _, value in reports]


def _participants(ranks: Ranks, peers: list[int]) -> list[int]:
    return sorted({*peers, *ranks.ep_group})


def _fingerprint(groups: list[RequestGroup]) -> bytes:
    digest = hashlib.blake2b()
    for request in (request for group in groups for request in group if request.sample_index == 0):
        params = vars(request.sampling_params) | {"logits_processor": None}
        decoding = request.decoding
        parts = (request.prompt_index, request.prompt_tokens, decoding.continuation, decoding.streamed, params)
        digest.update(repr((parts, decoding.salts)).encode())
    return digest.digest()
