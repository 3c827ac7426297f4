"""`megaroll route`."""

import dataclasses
import functools
import os
import sys
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from megaroll.base.errors import InvalidInputError
from megaroll.base.extras import needing
from megaroll.cli.flags import option
from megaroll.cli.http_flags import HttpFlags
from megaroll.router.options import POLICIES, RouterOptions

_workers = functools.partial(option, "Workers")
_policy = functools.partial(option, "Policy")
_prefixes = functools.partial(option, "Prefixes")
_DEFAULT = RouterOptions()


@dataclass(frozen=True, kw_only=True)
class RouterFlags:
    """The fields of `RouterOptions`."""

    health_interval: Annotated[float, _workers("Seconds between checks of a worker.")] = _DEFAULT.health_interval
    health_timeout: Annotated[float, _workers("Seconds of silence after which it is lost.")] = _DEFAULT.health_timeout
    max_retries: Annotated[int, _workers("Attempts after a request's first.")] = _DEFAULT.max_retries
    max_requests: Annotated[int, _workers("Most requests open at once.")] = _DEFAULT.max_requests

    policy: Annotated[str, _policy(f"One of {', '.join(POLICIES)}.")] = _DEFAULT.policy
    hit_weight: Annotated[float, _policy("The cost of a prompt that a worker has not seen.")] = _DEFAULT.hit_weight
    load_weight: Annotated[float, _policy("The cost of being the busiest worker.")] = _DEFAULT.load_weight
    absolute_threshold: Annotated[
        int, _policy("Ignore the caches when the highest load exceeds the lowest by more than this...")
    ] = _DEFAULT.absolute_threshold
    relative_threshold: Annotated[float, _policy("...and by more than this share of the highest.")] = (
        _DEFAULT.relative_threshold
    )
    load_source: Annotated[str, _policy("local, or metrics to poll the workers' /metrics.")] = _DEFAULT.load_source

    block_size: Annotated[int, _prefixes("Tokens in a block of the tree.")] = _DEFAULT.block_size
    tree_size: Annotated[int, _prefixes("Most blocks remembered, over all workers.")] = _DEFAULT.tree_size
    tree_ttl: Annotated[float, _prefixes("Seconds for which a block is remembered.")] = _DEFAULT.tree_ttl
    no_worker_tokenize: Annotated[bool, _prefixes("Never call a worker's /tokenize.", "--no-worker-tokenize")] = False

    def options(self) -> RouterOptions:
        fields = dataclasses.asdict(self)
        return RouterOptions(worker_tokenize=not fields.pop("no_worker_tokenize"), **fields)


def route(
    http: HttpFlags,
    flags: RouterFlags,
    worker: Annotated[list[str] | None, _workers("A worker's address. Repeatable.", metavar="URL")] = None,
    more_workers: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", help="More workers.")] = None,
    worker_api_key: Annotated[
        str | None,
        typer.Option(
            help="The key to send to the workers. Default: --api-key.",
            envvar="MEGAROLL_WORKER_API_KEY",
            rich_help_panel="Workers",
        ),
    ] = None,
    tokenizer: Annotated[str | None, _prefixes("Tokenize prompts here, with this folder, file or hub name.")] = None,
) -> None:
    """Spread requests over OpenAI-compatible servers, by the prefixes that each has cached."""
    options = flags.options()
    urls = [*(worker or ()), *(more_workers or ())]
    if not urls and not http.enable_control:
        raise InvalidInputError("Name a worker with --worker URL, or pass --enable-control to add them later.")
    with needing("serve"):
        from megaroll.router.app import Router
        from megaroll.web.listening import Listener, bind

    with bind(http.host, http.port) as bound:
        router = Router(
            urls,
            options,
            tokenizer=None if tokenizer is None else _load_tokenizer(tokenizer),
            worker_api_key=http.api_key if worker_api_key is None else worker_api_key,
            api_key=http.api_key,
            max_body_bytes=http.max_body_bytes,
            enable_control=http.enable_control,
        )
        listener = Listener(router.app, bound, http.drain_seconds, lambda: router.stop_in(http.drain_seconds))
        with listener.draining_on_signals():
            listener.run()


def _load_tokenizer(name: str) -> Any:
    # transformers imports torch wherever it finds it, though its tokenizers need none.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from megaroll.checkpoints.tokenizers import load_tokenizer

    return load_tokenizer(name)
