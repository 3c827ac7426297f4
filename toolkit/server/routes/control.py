"""The routes by which a trainer steers the server, in vLLM's API and in SGLang's. `megaroll.web` lists them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.server.fields import Fields
from megaroll.server.service import Service
from megaroll.web.bodies import json_response

router = APIRouter()

_SGLANG_PAUSES = {"abort": "abort", "in_place": "keep", "retract": "keep"}
_MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph", "scheduling")


def done(message: str, **more: Any) -> Response:
    return json_response({"success": True, "message": message, **more})


async def body_of(request: Request) -> Fields:
    """Of a route that takes no query."""
    _check_query(request)
    return await Fields.of(request)


def _check_query(request: Request, *known: str) -> None:
    for name in request.query_params:
        if not known:
            raise InvalidInputError(f"This route takes no query parameters; leave {name!r:.60} out.")
        checks.known_names("query parameter", [name[:100]], known)


def _query(request: Request, name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    value = request.query_params.get(name, choices[0]).lower()
    checks.one_of(name, value, choices)
    return value


@router.post("/pause")
async def pause(request: Request) -> Response:
    service = Service.of(request)
    _check_query(request, "mode", "clear_cache", "wait_for_inflight_requests")
    mode = _query(request, "mode", ("abort", "wait", "keep"))
    clears = _query(request, "clear_cache", ("true", "false")) == "true"
    waits = _query(request, "wait_for_inflight_requests", ("false", "true")) == "true"
    await service.updates.discard(even_if_begun=False)
    await service.dispatcher.pause("wait" if waits else mode)
    if clears:
        await service.dispatcher.command("reset_prefix_cache")
    return done("Paused.")


@router.post("/pause_generation")
async def pause_generation(request: Request) -> Response:
    service = Service.of(request)
    fields = await body_of(request)
    checks.one_of("mode", mode := fields.take("mode", str, "abort"), _SGLANG_PAUSES)
    fields.ignore("control_id")
    fields.done()
    await service.updates.discard(even_if_begun=False)
    await service.dispatcher.pause(_SGLANG_PAUSES[mode])
    return done("Paused.")


@router.post("/resume")
@router.post("/continue_generation")
async def resume(request: Request) -> Response:
    """It also commits the buckets that came in the pause. If that fails, the pause ends all the same."""
    service = Service.of(request)
    _check_query(request)
    try:
        await service.updates.end_with_pause()
    finally:
        await service.dispatcher.resume()
    return done("Resumed.")


@router.post("/abort_request")
async def abort_request(request: Request) -> Response:
    fields = await body_of(request)
    prefix = fields.name("rid")
    everything = fields.take("abort_all", bool, False)
    fields.ignore("abort_message")
    fields.done()
    if not prefix and not everything:
        raise InvalidInputError("Give a rid, or set abort_all.")
    # Finding none is no error: the request may have just ended, or be with another worker of a router.
    found = await Service.of(request).dispatcher.abort(None if everything else prefix)
    return done("Aborted." if found else "No open request matches.", aborted=found)


@router.post("/sleep")
async def sleep(request: Request) -> Response:
    service = Service.of(request)
    _check_query(request, "level", "mode")
    level = int(_query(request, "level", ("1", "2")))
    mode = _query(request, "mode", ("keep", "abort", "wait"))
    if mode == "keep":
        await _sleep(service, level, frees_cache=True)
        return done("Asleep.")
    was_paused = service.dispatcher.paused
    await service.dispatcher.pause(mode)
    try:
        await _sleep(service, level, frees_cache=True)
    finally:
        if not was_paused:
            await service.dispatcher.resume()
    return done("Asleep.")


@router.post("/release_memory_occupation")
async def release_memory_occupation(request: Request) -> Response:
    tags = await _tags_in_body(request)
    if tags & {"weights", "kv_cache"}:
        await _sleep(Service.of(request), 2 if "weights" in tags else 1, frees_cache="kv_cache" in tags)
    return done("Released.")


@router.post("/wake_up")
async def wake_up(request: Request) -> Response:
    _check_query(request, "tags")
    return await _wake(Service.of(request), _tags(request.query_params.getlist("tags")))


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(request: Request) -> Response:
    return await _wake(Service.of(request), await _tags_in_body(request))


async def _sleep(service: Service, level: int, frees_cache: bool) -> None:
    await service.dispatcher.command("sleep", level=level)
    service.cache_is_released |= frees_cache


async def _wake(service: Service, tags: set[str]) -> Response:
    """The weights need no waking, since an update takes their memory by itself. The KV cache waits for its own tag."""
    if service.cache_is_released and "kv_cache" not in tags:
        return done("Ready for new weights. The KV cache is still released.")
    await service.dispatcher.command("wake")
    service.cache_is_released = False
    return done("Awake.")


async def _tags_in_body(request: Request) -> set[str]:
    fields = await body_of(request)
    tags = _tags(fields.take("tags", list, []))
    fields.done()
    return tags


def _tags(given: list[Any]) -> set[str]:
    for tag in given:
        checks.one_of("A tag", tag, _MEMORY_TAGS)
    return set(given or _MEMORY_TAGS)


@router.post("/reset_prefix_cache")
@router.post("/reset_encoder_cache")
@router.api_route("/flush_cache", methods=["GET", "POST"])
async def reset_prefix_cache(request: Request) -> Response:
    # None of these can change a result: the reset never has to wait, and running requests keep valid KV.
    _check_query(request, "reset_running_requests", "reset_external", "timeout")
    await Service.of(request).dispatcher.command("reset_prefix_cache")
    return done("The prefix cache is empty.")


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    fields = await body_of(request)
    name = fields.name("lora_name")
    path = fields.need("lora_path", str)
    replace = fields.take("load_inplace", bool)
    fields.done()
    await Service.of(request).load_lora(name or "", path, bool(replace))
    return done(f"Loaded {name!r}.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    fields = await body_of(request)
    name = fields.need("lora_name", str)
    fields.ignore("lora_int_id")
    fields.done()
    await Service.of(request).unload_lora(name)
    return done(f"Unloaded {name!r}.")
