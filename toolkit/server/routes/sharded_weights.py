"""The route by which an `rl.WeightSender` has the server come for its shards."""

from fastapi import APIRouter, Request, Response

from megaroll.models.parallel.job_group import Address
from megaroll.server.routes.control import body_of, done
from megaroll.server.service import Service

router = APIRouter()


@router.post("/update_weights_from_sender")
async def update_weights_from_sender(request: Request) -> Response:
    service = Service.of(request)
    settings = service.settings
    fields = await body_of(request)
    address = Address.parse(fields.need("address", str))
    name = fields.name("name") or str(request.base_url)
    fields.done()
    address = address._replace(host=settings.trainer_hosts.check(address.host))
    await service.updates.discard(even_if_begun=True)
    await service.dispatcher.command(
        "receive_shards",
        address=str(address),
        in_place=settings.update_in_place,
        timeout_seconds=settings.transfer_seconds,
        wait_seconds=0,  # a sender offers its update before it calls
        name=name,
    )
    service.note_new_weights()
    return done("The weights are updated.", weight_version=service.dispatcher.state.weight_version)
