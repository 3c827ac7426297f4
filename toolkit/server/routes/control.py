"""The routes by which a trainer steers the server, in vLLM's API and in SGLang's. `megaroll.web` lists them."""

import time

from fastapi import APIRouter, Request, Response

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.server.fields import MAX_NAME_CHARACTERS, Fields
from megaroll.server.service import Service
from megaroll.web.bodies import error_body, json_response, status_of

router = APIRouter()

_SGLANG_PAUSES = {"abort": "abort", "in_place": "keep", "retract": "keep"}


def _done(message: str, **more: str) -> Response:
    return json_response({"success": True, "message": message, **more})


def _query(request: Request, name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    value = request.query_params.get(name, choices[0]).lower()
    checks.one_of(name, value, choices)
    return value


@router.post("/pause")
async def pause(request: Request) -> Response:
    dispatcher = Service.of(request).dispatcher
    mode = _query(request, "mode", ("abort", "wait", "keep"))
    clears = _query(request, "clear_cache", ("true", "false")) == "true"
    waits = _query(request, "wait_for_inflight_requests", ("false", "true")) == "true"
    await dispatcher.pause("wait" if waits else mode)
    if clears:
        await dispatcher.command("reset_prefix_cache")
    return _done("Paused.")


@router.post("/pause_generation")
async def pause_generation(request: Request) -> Response:
    fields = await Fields.of(request)
    checks.one_of("mode", mode := fields.take("mode", str, "abort"), _SGLANG_PAUSES)
    fields.done()
    await Service.of(request).dispatcher.pause(_SGLANG_PAUSES[mode])
    return _done("Paused.")


@router.post("/resume")
@router.post("/continue_generation")
async def resume(request: Request) -> Response:
    await Service.of(request).dispatcher.resume()
    return _done("Resumed.")


@router.post("/abort_request")
async def abort_request(request: Request) -> Response:
    fields = await Fields.of(request)
    name = fields.name("rid")
    everything = fields.take("abort_all", bool, False)
    fields.done()
    if not name and not everything:
        raise InvalidInputError("Give a rid, or set abort_all.")
    await Service.of(request).dispatcher.abort(None if everything else name)
    return _done("Aborted.")


@router.post("/sleep")
async def sleep(request: Request) -> Response:
    await Service.of(request).dispatcher.command("sleep", level=int(_query(request, "level", ("1", "2"))))
    return _done("Asleep.")


@router.post("/wake_up")
async def wake_up(request: Request) -> Response:
    await Service.of(request).dispatcher.command("wake")
    return _done("Awake.")


@router.post("/reset_prefix_cache")
@router.api_route("/flush_cache", methods=["GET", "POST"])
async def reset_prefix_cache(request: Request) -> Response:
    await Service.of(request).dispatcher.command("reset_prefix_cache")
    return _done("The prefix cache is empty.")


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request) -> Response:
    service = Service.of(request)
    try:
        fields = await Fields.of(request)
        path = fields.need("model_path", str)
        iteration = fields.take("iteration")
        label = fields.take("weight_version")
        aborts = fields.take("abort_all_requests", bool, False)
        if not isinstance(label, str | None):
            label = str(checks.integer("weight_version", label, 0))
        checks.integer("The length of weight_version", len(label or ""), high=MAX_NAME_CHARACTERS)
        if iteration not in (None, "release"):
            checks.integer("iteration", iteration, 0, 2**63)
        fields.ignore(
            "load_format", "flush_cache", "is_async", "torch_empty_cache", "recapture_cuda_graph", "keep_pause"
        )
        fields.done()
        source = await service.allowed_folder(path)
        if aborts:
            await service.dispatcher.abort()
        await service.dispatcher.command("update_weights", source=source, iteration=iteration, label=label)
    except MegarollError as error:
        body = error_body(status_of(error), str(error))
        return json_response({"success": False, "message": body["error"]["message"], **body}, status_of(error))
    service.weights_load_time = time.time()
    return _done("The weights are updated.", weight_version=service.dispatcher.state.weight_version)


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    fields = await Fields.of(request)
    name = fields.name("lora_name")
    path = fields.need("lora_path", str)
    replace = fields.take("load_inplace", bool)
    fields.done()
    await Service.of(request).load_lora(name or "", path, bool(replace))
    return _done(f"Loaded {name!r}.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    fields = await Fields.of(request)
    name = fields.need("lora_name", str)
    fields.ignore("lora_int_id")
    fields.done()
    await Service.of(request).unload_lora(name)
    return _done(f"Unloaded {name!r}.")
