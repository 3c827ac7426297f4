"""A server's life on every rank: wire the threads together, step until the listener has drained, and shut down."""

import asyncio
import atexit
import contextlib
import functools
import gc
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI

from megaroll.base.errors import MegarollError
from megaroll.controllers.lora import LoRARequest
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.models.parallel.ranks import Ranks
from megaroll.server import routes, voices, watchdog
from megaroll.server.dispatcher import Dispatcher, Peer
from megaroll.server.leader import Leader
from megaroll.server.links import Link
from megaroll.server.messages import ToRank
from megaroll.server.ranks import STOP, Rank
from megaroll.server.service import Service, Settings
from megaroll.web.app import new_app
from megaroll.web.listening import Listener

_KEEP_ALIVE_SECONDS = 3600  # a rank's wait for a message times out after days


def serve(engine: TextEngine, settings: Settings, bound: socket.socket | None, abort: Callable[[str], None]) -> None:
    """All ranks must call, in their main thread. Rank 0 has the socket. `abort` ends the process from any thread."""
    ranks = EngineCore.of(engine).ranks
    loras = [LoRARequest(name, id, path) for id, (name, path) in enumerate(settings.loras.items(), 1)]
    for lora in loras:
        engine.add_lora(lora)
    with ranks.together(ranks.world):
        named = voices.encoded(engine, settings.voices)  # only rank 0 has any
    commands_are_relayed = ranks.exchange(ranks.world, ranks.is_leader and ranks.me != ranks.ep_leaders[0])
    links = {peer: Link(ranks, peer) for peer in (ranks.world[1:] if ranks.me == 0 else [0])}
    gc.freeze()  # or each full collection walks all of torch and Megatron, and stalls a step
    atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked
    if bound is None:
        _run_other_rank(engine, links[0])
    else:
        service = Service(engine, Dispatcher(settings.max_queue), settings, loras, named)
        _serve_clients(service, bound, links, commands_are_relayed, abort)


def _run_to_end(rank: Rank, ranks: Ranks, links: dict[int, Link]) -> None:
    try:
        rank.run()
    except Exception:
        ranks.raise_if_timed_out()  # rather than the broken connection that the timeout left
        raise
    for link in links.values():
        link.send(None)
    for link in links.values():
        link.join()
    ranks.exchange(ranks.world, None)


def _run_other_rank(engine: TextEngine, link: Link) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # torchrun signals every rank, and rank 0 needs us to drain
        signal.signal(number, signal.SIG_IGN)
    ranks = EngineCore.of(engine).ranks
    rank = (Leader if ranks.is_leader else Rank)(engine, link.send)
    link.start(rank.post, rank.post)
    _run_to_end(rank, ranks, {0: link})


def _serve_clients(
    service: Service,
    bound: socket.socket,
    links: dict[int, Link],
    commands_are_relayed: list[bool],
    abort: Callable[[str], None],
) -> None:
    dispatcher = service.dispatcher
    seconds = service.settings.drain_seconds
    leader = Leader(service.engine, functools.partial(dispatcher.receive, 0))
    ranks = EngineCore.of(service.engine).ranks
    senders: dict[int, Callable[[ToRank], None]] = {0: leader.post}
    senders |= {rank: link.send for rank, link in links.items()}
    dispatcher.connect(
        {rank: Peer(send, rank in ranks.leaders, commands_are_relayed[rank]) for rank, send in senders.items()}
    )
    for rank, link in links.items():
        link.start(functools.partial(dispatcher.receive, rank), leader.post)
    listener = Listener(_application(service), bound, seconds, functools.partial(dispatcher.drain, seconds))

    def listen() -> None:
        try:
            listener.run()
            dispatcher.broadcast(STOP, {})
        except BaseException as error:
            leader.post(error if isinstance(error, Exception) else MegarollError("The listener failed to start."))

    thread = threading.Thread(target=listen, name="megaroll-http", daemon=True)

    def tell_clients(cause: str) -> None:
        dispatcher.close(f"The engine has failed: {cause}")
        listener.should_exit = True
        thread.join(timeout=2)  # for them to hear of it

    def give_up(cause: str) -> None:
        try:
            tell_clients(cause)
        finally:
            abort(cause)

    with watchdog.watched(listener, ranks, seconds, give_up):
        thread.start()
        try:
            _run_to_end(leader, ranks, links)
        except Exception as error:
            tell_clients(str(error))
            raise


def _application(service: Service) -> FastAPI:
    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await service.dispatcher.command("report")

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.dispatcher.start()
        task = asyncio.create_task(keep_alive())
        yield
        task.cancel()

    settings = service.settings
    app = new_app(
        api_key=settings.api_key,
        max_body_bytes=settings.max_body_bytes,
        enable_control=settings.enable_control,
        lifespan=lifespan,
    )
    app.state.service = service
    for router in routes.routers(speaks=service.engine.model.architecture.speech is not None):
        app.include_router(router)
    return app
