"""`megaroll serve`."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.base.extras import needing
from megaroll.cli import launch, speech_rows
from megaroll.cli.flags import LOGPROBS_MODES_HELP, ModelFlags, option
from megaroll.cli.http_flags import HttpFlags

_server = functools.partial(option, "Server")


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    served_model_name: Annotated[str | None, _server("The model's name for clients. Default: SOURCE.")] = None
    lora: Annotated[
        list[str] | None, option("Adapters", "Serve an adapter as the model NAME. Repeatable.", metavar="NAME=FOLDER")
    ] = None
    control_root: Annotated[
        list[Path] | None, _server("Let control routes read weights and adapters here. Repeatable.", metavar="FOLDER")
    ] = None
    trainer_host: Annotated[
        list[str] | None,
        _server("Take weight updates from this host or CIDR network. Repeatable.", metavar="HOST"),
    ] = None
    transfer_seconds: Annotated[float, _server("The longest wait for a trainer in a weight update.")] = 300.0
    update_in_place: Annotated[
        bool, _server("Write a trainer's buckets straight into the model, with no second copy.", "--update-in-place")
    ] = False
    image_host: Annotated[
        list[str] | None, _server("Fetch the image URLs of this host. Repeatable.", metavar="HOST")
    ] = None
    voice: Annotated[
        list[str] | None,
        _server("Name a recording, whose transcript is beside it as .txt. Repeatable.", metavar="NAME=FILE"),
    ] = None
    max_queue: Annotated[int, _server("Maximum queued and running sequences. More get status 429.")] = 16384
    logprobs_mode: Annotated[
        str | None, _server(f"{LOGPROBS_MODES_HELP}, unless a request says. Default: raw; scaled for /generate.")
    ] = None
    separate_reasoning: Annotated[
        bool,
        _server("Return a chat's reasoning apart, and begin structures and stops after it.", "--separate-reasoning"),
    ] = False

    def __post_init__(self) -> None:
        checks.integer("--max-queue", self.max_queue, 1)
        checks.positive("--transfer-seconds", self.transfer_seconds, 86_400)
        checks.one_of("--logprobs-mode", self.logprobs_mode or "raw", ("raw", "scaled", "sampled"))
        for root in self.control_root or ():
            if not root.is_dir():
                raise InvalidInputError(f"--control-root {root} is not a folder; create it, or correct the path.")

    def loras(self, model_name: str) -> dict[str, str]:
        folders: dict[str, str] = {}
        for pair in self.lora or ():
            name, _, folder = pair.partition("=")
            if not name or not folder or name in (model_name, *folders):
                raise InvalidInputError(f"--lora takes NAME=FOLDER, with a name of its own, not {pair!r:.200}.")
            folders[name] = folder
        return folders


def serve(model: ModelFlags, http: HttpFlags, server: ServerFlags) -> None:
    """Serve a model over HTTP, with the OpenAI, vLLM, SGLang and Megatron APIs."""
    name = server.served_model_name or model.source
    loras = server.loras(name)
    voices = speech_rows.named_voices(server.voice or []) if launch.rank() == 0 else {}
    for flag, value in (("--control-root", server.control_root), ("--trainer-host", server.trainer_host)):
        if value and not http.enable_control:
            raise InvalidInputError(f"{flag} is for the control routes; add --enable-control.")
    with needing("serve"):
        import aiohttp  # noqa: F401
        import prometheus_client  # noqa: F401

        from megaroll.web import app, hosts, listening  # noqa: F401
    trainer_hosts = hosts.AllowedHosts("--trainer-host", server.trainer_host or ())
    if model.ranks_to_start:
        return model.run_ranks(http.drain_seconds)
    bound = listening.bind(http.host, http.port) if launch.rank() == 0 else None

    from megaroll.server import running
    from megaroll.server.service import Settings

    settings = Settings(
        model_name=name,
        api_key=http.api_key,
        enable_control=http.enable_control,
        max_body_bytes=http.max_body_bytes,
        drain_seconds=http.drain_seconds,
        max_queue=server.max_queue,
        logprobs_mode=server.logprobs_mode,
        max_lora_rank=model.max_lora_rank,
        separate_reasoning=server.separate_reasoning,
        trainer_hosts=trainer_hosts,
        transfer_seconds=server.transfer_seconds,
        update_in_place=server.update_in_place,
        loras=loras,
        voices=voices,
        control_roots=[root.resolve() for root in server.control_root or ()],
        image_hosts=[host.lower() for host in server.image_host or ()],
    )
    engine = model.load(share_prompts=False)  # each replica has its own requests, and so its own seeds
    running.serve(engine, settings, bound, launch.abort)
    engine.close()
