"""What the server is, and how it is doing."""

import os
from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response

from megaroll import __version__
from megaroll.engines.core import EngineCore
from megaroll.server.metrics import Series
from megaroll.server.service import Model, Service
from megaroll.web.bodies import HttpError, json_response

router = APIRouter()

_VLLM_VERSION = "0.32.0"  # whose API we follow; TRL decides by it whether to ask for sampling masks


@router.get("/health")
async def health(request: Request) -> Response:
    service = Service.of(request)
    if refusal := service.dispatcher.refusal:
        raise HttpError(503, refusal)
    if stall := EngineCore.of(service.engine).ranks.heartbeat.stall:
        raise HttpError(503, f"{stall}; the server exits if that lasts for --timeout-seconds.")
    return Response()


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    """Whether the server could generate: it has its weights, and every rank comes round to its next step."""
    await health(request)
    dispatcher = Service.of(request).dispatcher
    await dispatcher.command("report")
    if not dispatcher.state.ready:
        raise HttpError(503, "The server is asleep, or has no weights; wake it, or update them.")
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = Service.of(request)
    dispatcher = service.dispatcher
    series = Series(service.base.name, dispatcher.totals, list(dispatcher.loads.values()))
    return Response(prometheus_client.generate_latest(series), media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = Service.of(request)
    return json_response({"object": "list", "data": [_card(service, model) for model in service.models.values()]})


@router.get("/v1/models/{name:path}")
async def one_model(request: Request) -> Response:
    service = Service.of(request)
    return json_response(_card(service, service.named_model(request.path_params["name"])))


def _card(service: Service, model: Model) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": service.started,
        "owned_by": "megaroll",
        "parent": model.lora and service.base.name,
        "max_model_len": service.engine.max_length,
    }


@router.get("/version")
async def version(request: Request) -> Response:
    return json_response({"version": _VLLM_VERSION, "megaroll": __version__})


@router.get("/get_world_size")
async def world_size(request: Request) -> Response:
    return json_response({"world_size": len(EngineCore.of(Service.of(request).engine).ranks.world)})


@router.get("/model_info")
@router.get("/get_model_info")
@router.get("/get_weight_version")
async def model_info(request: Request) -> Response:
    return json_response(_model_info(Service.of(request)))


def _model_info(service: Service) -> dict[str, Any]:
    return {
        "model_path": service.base.name,
        "served_model_name": service.base.name,
        "is_generation": True,
        "has_image_understanding": service.engine.model.architecture.vision is not None,
        "weight_version": service.dispatcher.state.weight_version,
    }


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    return json_response({"loads": _loads(Service.of(request))})


@router.get("/get_load")
async def older_loads(request: Request) -> Response:
    """sglang-router asks here."""
    return json_response([load | {"num_tokens": load["num_used_tokens"]} for load in _loads(Service.of(request))])


def _loads(service: Service) -> list[dict[str, int]]:
    """Of each replica. slime aborts until they are all empty, so a sample counts from its arrival."""
    dispatcher = service.dispatcher
    limits = service.engine.scheduler.limits
    rows = []
    for dp_rank, (leader, load) in enumerate(dispatcher.loads.items()):
        num_samples = dispatcher.num_samples(leader)
        num_running = min(load.running, num_samples)
        rows.append(
            {
                "dp_rank": dp_rank,
                "num_reqs": num_samples,
                "num_running_reqs": num_running,
                "num_waiting_reqs": num_samples - num_running,
                "num_used_tokens": load.used_blocks * limits.block_size,
                "max_total_num_tokens": limits.num_blocks * limits.block_size,
            }
        )
    return rows


def _sglang_arguments(request: Request) -> dict[str, Any]:
    """Those that slime and miles read or compare as they start. SGLang's TP size counts its DP replicas too."""
    service = Service.of(request)
    model = service.engine.model
    config = model.config
    num_ranks = len(model.ranks.world)
    num_replicas = len(service.dispatcher.loads)
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    host, port = request.scope["server"]  # of this connection, so it is no wildcard address
    return {
        "host": host,
        "port": port,
        "num_gpus": num_ranks,
        "tp_size": num_ranks // config.pipeline_model_parallel_size,
        "pp_size": config.pipeline_model_parallel_size,
        "ep_size": config.expert_model_parallel_size,
        "dp_size": num_replicas,
        "enable_dp_attention": num_replicas > 1,
        "nnodes": num_ranks // int(os.environ.get("LOCAL_WORLD_SIZE", num_ranks)),
        "node_rank": 0,
        "base_gpu_id": int(first_gpu) if first_gpu.isdecimal() else 0,
        "gpu_id_step": 1,
        "dtype": str(config.params_dtype).removeprefix("torch."),
        "context_length": service.engine.max_length,
        "disaggregation_mode": "null",
        "enable_memory_saver": False,
        "enable_return_routed_experts": model.architecture.experts is not None,
    }


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    """The parts of vLLM's and SGLang's settings that trainers read, and what a router compares among its workers."""
    service = Service.of(request)
    engine = service.engine
    config = service.engine.model.config
    limits = service.engine.scheduler.limits
    rounding = [name for name in vars(engine.model.precision).values() if name in ("bfloat16", "int8")]
    described = {
        "model_config": {
            "model": service.base.name,
            "dtype": str(config.params_dtype),
            "max_model_len": engine.max_length,
            "logprobs_mode": "processed_logprobs" if service.settings.logprobs_mode == "sampled" else "raw_logprobs",
            "return_sampling_mask": True,
            "quantization": "int8" if "int8" in rounding else None,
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
    num_replicas = len(service.dispatcher.loads)
    vocab_size = service.base.controller.vocab_size
    shape = engine.model.architecture
    identity = {
        "instance": service.instance,
        "model_shape": ", ".join(
            [f"{shape.num_layers} layers, hidden size {shape.hidden_size}, {vocab_size} tokens", *rounding]
        ),
        "weights_load_time": service.weights_load_time,
        "adapters": {
            name: {"digest": model.digest, "load_time": model.load_time}
            for name, model in service.models.items()
            if model.lora is not None
        },
    }
    flat = _model_info(service) | _sglang_arguments(request)
    return json_response({"vllm_config": described, "replicas": num_replicas, **flat, **identity})


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    return json_response({"is_paused": Service.of(request).dispatcher.paused})


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": Service.of(request).dispatcher.state.asleep})
