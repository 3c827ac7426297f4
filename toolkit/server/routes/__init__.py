"""The APIs. Each reads its fields into a GenerationRequest, and writes the Deltas back in its own shape."""

from typing import Any

from fastapi import APIRouter

from megaroll.base.errors import InvalidInputError
from megaroll.server.routes import chat, completions, control, megatron, sglang, speech, status, tokens

_TEXT = [module.router for module in (completions, chat, sglang, megatron, tokens)]


def routers(speaks: bool) -> list[APIRouter]:
    """The routes of the other kind of model answer with where to go instead."""
    ours, others = ([speech.router], _TEXT) if speaks else (_TEXT, [speech.router])

    async def refuse() -> None:
        kind, path = ("speech", "/v1/audio/speech") if speaks else ("text", "/v1/completions")
        raise InvalidInputError(f"This server has a {kind} model, which that route does not take; use {path}.")

    refusals = APIRouter()
    routes: list[Any] = [route for router in others for route in router.routes]
    for route in routes:
        refusals.add_api_route(route.path, refuse, methods=route.methods)
    return [*ours, refusals, status.router, control.router]
