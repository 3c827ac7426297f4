"""What the server is, and how it is doing."""

import prometheus_client
from fastapi import APIRouter, Request, Response

from megaroll.engines.core import EngineCore
from megaroll.server.metrics import Series
from megaroll.server.service import Service
from megaroll.web.bodies import HttpError, json_response

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    service = Service.of(request)
    if refusal := service.dispatcher.refusal:
        raise HttpError(503, refusal)
    if stall := EngineCore.of(service.engine).ranks.heartbeat.stall:
        raise HttpError(503, f"{stall}; the server exits if that lasts for --timeout-seconds.")
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = Service.of(request)
    dispatcher = service.dispatcher
    num_blocks = service.engine.scheduler.limits.num_blocks
    series = Series(service.base.name, dispatcher.totals, list(dispatcher.loads.values()), num_blocks)
    return Response(prometheus_client.generate_latest(series), media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = Service.of(request)
    shared = {"object": "model", "created": service.started, "owned_by": "megaroll"}
    shared["max_model_len"] = service.engine.max_length
    data = [
        {"id": name, "parent": model.lora and service.base.name, **shared} for name, model in service.models.items()
    ]
    return json_response({"object": "list", "data": data})


@router.get("/server_info")
async def server_info(request: Request) -> Response:
    """The parts of vLLM's configuration that TRL reads, and what a router compares among its workers."""
    service = Service.of(request)
    engine = service.engine
    config = service.engine.model.config
    limits = service.engine.scheduler.limits
    described = {
        "model_config": {
            "model": service.base.name,
            "dtype": str(config.params_dtype),
            "max_model_len": engine.max_length,
            "logprobs_mode": "processed_logprobs" if service.settings.logprobs_mode == "sampled" else "raw_logprobs",
        },
        "cache_config": {"block_size": limits.block_size, "num_gpu_blocks": limits.num_blocks},
        "lora_config": {"max_loras": limits.max_loras, "max_lora_rank": service.settings.max_lora_rank},
        # TRL takes a larger data_parallel_size to mean that an adapter reaches one replica only. Ours reach all.
        "parallel_config": {
            "tensor_parallel_size": config.tensor_model_parallel_size,
            "pipeline_parallel_size": config.pipeline_model_parallel_size,
            "data_parallel_size": 1,
        },
        "weight_transfer_config": None,
    }
    version = service.dispatcher.state.weight_version
    num_replicas = len(service.dispatcher.loads)
    vocab_size = service.base.controller.vocab_size
    shape = engine.model.architecture
    rounding = [name for name in vars(engine.model.precision).values() if name in ("bfloat16", "int8")]
    identity = {
        "instance": service.instance,
        "model_shape": ", ".join(
            [f"{shape.num_layers} layers, hidden size {shape.hidden_size}, {vocab_size} tokens", *rounding]
        ),
        "weight_version": version,
        "weights_load_time": service.weights_load_time,
        "adapters": {
            name: {"digest": model.digest, "load_time": model.load_time}
            for name, model in service.models.items()
            if model.lora is not None
        },
    }
    return json_response({"vllm_config": described, "replicas": num_replicas, **identity})


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    return json_response({"is_paused": Service.of(request).dispatcher.paused})


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": Service.of(request).dispatcher.state.asleep})
