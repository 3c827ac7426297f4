"""The APIs. Each reads its fields into a GenerationRequest, and writes the Deltas back in its own shape."""

from typing import Any

from fastapi import APIRouter, Response

from megaroll import __version__
from megaroll.base.errors import InvalidInputError
from megaroll.server.routes import (
    chat,
    completions,
    control,
    inference,
    megatron,
    sglang,
    sharded_weights,
    speech,
    status,
    tokens,
    weights,
)
from megaroll.web.bodies import json_response

_TEXT = [module.router for module in (completions, chat, sglang, megatron, inference, tokens)]


def routers(speaks: bool) -> list[APIRouter]:
    """The routes of the other kind of model answer with where to go instead."""
    ours, others = ([speech.router], _TEXT) if speaks else (_TEXT, [speech.router])

    async def refuse() -> None:
        kind, path = ("speech", "/v1/audio/speech") if speaks else ("text", "/v1/completions")
        raise InvalidInputError(f"This server has a {kind} model, which that route does not take; use {path}.")

    served = [*ours, status.router, control.router, weights.router, sharded_weights.router]

    async def describe() -> Response:
        """Only which routes there are, which TRL looks up here."""
        paths: dict[str, dict[str, Any]] = {}
        for route in _routes(served):
            paths.setdefault(route.path_format, {}).update({method.lower(): {} for method in route.methods})
        return json_response(
            {"openapi": "3.1.0", "info": {"title": "megaroll", "version": __version__}, "paths": paths}
        )

    more = APIRouter()
    more.add_api_route("/openapi.json", describe)
    for route in _routes(others):
        more.add_api_route(route.path, refuse, methods=route.methods)
    return [*served, more]


def _routes(some: list[APIRouter]) -> list[Any]:
    return [route for router in some for route in router.routes]
