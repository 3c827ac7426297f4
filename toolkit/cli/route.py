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

    health_interval: Annotated[float, _workers("Seconds between health checks of a worker.")] = _DEFAULT.health_interval
    health_timeout: Annotated[float, _workers("Seconds without a reply before a worker is unhealthy.")] = (
        _DEFAULT.health_timeout
    )
    max_retries: Annotated[int, _workers("Maximum retries per request.")] = _DEFAULT.max_retries
    max_requests: Annotated[int, _workers("Maximum in-flight requests.")] = _DEFAULT.max_requests

    policy: Annotated[str, _policy(f"Routing policy: {', '.join(POLICIES)}.")] = _DEFAULT.policy
    hit_weight: Annotated[float, _policy("Weight of prefix cache misses in a worker's cost.")] = _DEFAULT.hit_weight
    load_weight: Annotated[float, _policy("Weight of load in a worker's cost.")] = _DEFAULT.load_weight
    absolute_threshold: Annotated[
        int, _policy("Route by load alone when the load gap exceeds this and --relative-threshold.")
    ] = _DEFAULT.absolute_threshold
    relative_threshold: Annotated[
        float, _policy("The load gap as a fraction of the highest load; see --absolute-threshold.")
    ] = _DEFAULT.relative_threshold
    load_source: Annotated[str, _policy("local counts in-flight requests; metrics polls the workers' /metrics.")] = (
        _DEFAULT.load_source
    )

    block_size: Annotated[int, _prefixes("Tokens per block of the prefix tree.")] = _DEFAULT.block_size
    tree_size: Annotated[int, _prefixes("Maximum blocks in the prefix tree, over all workers.")] = _DEFAULT.tree_size
    tree_ttl: Annotated[float, _prefixes("Seconds before a block expires.")] = _DEFAULT.tree_ttl
    no_worker_tokenize: Annotated[bool, _prefixes("Never call a worker's /tokenize.", "--no-worker-tokenize")] = False

    def options(self) -> RouterOptions:
        fields = dataclasses.asdict(self)
        return RouterOptions(worker_tokenize=not fields.pop("no_worker_tokenize"), **fields)


def route(
    http: HttpFlags,
    flags: RouterFlags,
    worker: Annotated[list[str] | None, _workers("A worker's address. Repeatable.", metavar="URL")] = None,
    more_workers: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", help="More workers.")] = None,
    worker_host: Annotated[
        list[str] | None,
        _workers("Let control routes add workers on this host or CIDR network. Repeatable.", metavar="HOST"),
    ] = None,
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
    """Load-balance OpenAI-compatible servers, with prefix-aware routing."""
    options = flags.options()
    urls = [*(worker or ()), *(more_workers or ())]
    if not urls and not http.enable_control:
        raise InvalidInputError("Name a worker with --worker URL, or pass --enable-control to add them later.")
    if worker_host and not http.enable_control:
        raise InvalidInputError("--worker-host is for the control routes; add --enable-control.")
    with needing("serve"):
        from megaroll.router.app import Router
        from megaroll.web.listening import Listener, bind

    with bind(http.host, http.port) as bound:
        router = Router(
            urls,
            options,
            tokenizer=None if tokenizer is None else _load_tokenizer(tokenizer),
            worker_api_key=http.api_key if worker_api_key is None else worker_api_key,
            worker_hosts=worker_host or (),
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
