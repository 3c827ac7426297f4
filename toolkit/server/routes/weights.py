"""SGLang's routes for new weights, from a disk or by a trainer's broadcasts."""

from fastapi import APIRouter, Request, Response

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.server.fields import MAX_NAME_CHARACTERS, Fields
from megaroll.server.routes.control import body_of, done
from megaroll.server.service import Service

router = APIRouter()

_DEFAULT_GROUP = "weight_update_group"
_INSTEAD = "broadcast the weights with /update_weights_from_distributed, or use /update_weights_from_disk"
REFUSED = {
    "/update_weights_from_tensor": f"Its body is a pickle, which the server never loads; {_INSTEAD}.",
    **dict.fromkeys(
        ("/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"),
        f"vLLM's own NCCL transfer is not implemented; sync a LoRA adapter, or {_INSTEAD}.",
    ),
    "/pull_weights": f"Deltas are not applied here; {_INSTEAD}.",
    "/post_process_weights": "Send unquantized weights; the server's --quantization applies after each update.",
    "/weights_checker": "Turn the trainer's check of the weights off; an update that lacks a tensor fails by itself.",
}


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request) -> Response:
    service = Service.of(request)
    fields = await body_of(request)
    path = fields.need("model_path", str)
    iteration = fields.take("iteration")
    label = _label(fields, "weight_version")
    aborts = fields.take("abort_all_requests", bool, False)
    if iteration not in (None, "release"):
        checks.integer("iteration", iteration, 0, 2**63)
    fields.ignore("load_format", "flush_cache", "is_async", "torch_empty_cache", "recapture_cuda_graph", "keep_pause")
    fields.ignore("token_step")
    fields.off("manifest")
    fields.done()
    source = await service.allowed_folder(path)
    await service.updates.discard(even_if_begun=True)
    if aborts:
        await service.dispatcher.abort()
    await service.dispatcher.command("update_weights", source=source, iteration=iteration, label=label)
    service.note_new_weights()
    return _done_with_version(service, "The weights are updated.")


@router.post("/init_weights_update_group")
async def init_weights_update_group(request: Request) -> Response:
    service = Service.of(request)
    fields = await body_of(request)
    address = fields.need("master_address", str)
    group = {
        "name": fields.name("group_name") or _DEFAULT_GROUP,
        "master_port": checks.integer("master_port", fields.need("master_port"), 1, 65535),
        "rank_offset": checks.integer("rank_offset", fields.need("rank_offset"), 1, 2**31 - 1),
        "world_size": checks.integer("world_size", fields.need("world_size"), 2, 2**31 - 1),
        "backend": fields.take("backend", str, "nccl"),
    }
    fields.done()
    await service.updates.join_group(master_address=service.settings.trainer_hosts.check(address), **group)
    return done("Joined the group.")


@router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(request: Request) -> Response:
    fields = await body_of(request)
    name = fields.name("group_name") or _DEFAULT_GROUP
    fields.done()
    await Service.of(request).updates.leave_group(name)
    return done("Left the group.")


@router.post("/begin_weight_update")
async def begin_weight_update(request: Request) -> Response:
    fields = await body_of(request)
    _read_selector(fields)
    fields.done()
    await Service.of(request).updates.begin()
    return done("A weight update is open.")


@router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: Request) -> Response:
    service = Service.of(request)
    fields = await body_of(request)
    bucket = {name: fields.need(name, list) for name in ("names", "dtypes", "shapes")}
    group_name = fields.name("group_name") or _DEFAULT_GROUP
    label = _label(fields, "weight_version")
    aborts = fields.take("abort_all_requests", bool, False)
    _read_selector(fields)
    fields.ignore("flush_cache", "torch_empty_cache")
    fields.off("load_format")
    fields.done()
    if aborts:
        await service.dispatcher.abort()
    await service.updates.receive(label, group_name=group_name, **bucket)
    if service.updates.is_open:
        return _done_with_version(service, "Received. These tensors take effect when the whole update ends.")
    return _done_with_version(service, "The weights are updated.")


@router.post("/end_weight_update")
async def end_weight_update(request: Request) -> Response:
    service = Service.of(request)
    (await body_of(request)).done()
    await service.updates.end()
    return _done_with_version(service, "The weights are updated.")


@router.post("/update_weight_version")
async def update_weight_version(request: Request) -> Response:
    service = Service.of(request)
    fields = await body_of(request)
    if not (label := _label(fields, "new_version")):
        raise InvalidInputError("The field new_version is missing; add it.")
    aborts = fields.take("abort_all_requests", bool, True)
    fields.done()
    if aborts:
        await service.dispatcher.abort()
    await service.updates.set_version(label)
    return done("The version is set.", new_version=label)


async def _refuse(request: Request) -> None:
    path = request.scope["path"].rstrip("\n")
    raise InvalidInputError(f"{path} is not supported. {REFUSED[path]}")


for _path in REFUSED:
    router.add_api_route(_path, _refuse, methods=["POST"])


def _label(fields: Fields, name: str) -> str | None:
    label = fields.take(name)
    if not isinstance(label, str | None):
        label = str(checks.integer(name, label, 0))
    checks.integer(f"The length of {name}", len(label or ""), high=MAX_NAME_CHARACTERS)
    return label or None


def _read_selector(fields: Fields) -> None:
    """SGLang's third choice updates a draft model alone."""
    checks.one_of("selector", fields.take("selector", default="all"), ("all", "target"))


def _done_with_version(service: Service, message: str) -> Response:
    return done(message, weight_version=service.dispatcher.state.weight_version)
