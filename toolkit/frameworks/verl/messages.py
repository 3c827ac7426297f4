"""What a replica's relay and its leaders send each other through Ray."""

from typing import Any, NamedTuple


class Generate(NamedTuple):
    key: int
    prompt_ids: list[int]
    sampling_params: dict[str, Any]
    images: list[Any] | None
    processor_options: dict[str, Any] | None


class Abort(NamedTuple):
    key: int


Message = Generate | Abort
Result = tuple[int, Any]  # a key, and its TokenOutput or its exception


def on_rollout(worker: Any, method: str, *arguments: Any) -> Any:
    """For `worker.__ray_call__`: call a method of the `Rollout` in that worker."""
    if hasattr(worker, "server_adapter"):
        return getattr(worker.server_adapter, method)(*arguments)
    (host,) = (each for each in getattr(worker, "worker_dict", {"": worker}).values() if getattr(each, "rollout", None))
    host.rollout.trainer = getattr(host.actor, "engine", None)  # verl does not hand it over
    return getattr(host.rollout, method)(*arguments)
