"""Megatron-LM's real `pretrain`, with our hook, on stand-ins for CUDA. It ships with megatron-core 0.21.

`pretrain_on_cpu.py FLAGS` trains on a count from 1 to 8, and prints what the hook and Megatron make of it.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from support import stock_megatron as stock

from megaroll import SamplingParams, rl

TEXT = torch.arange(17) % 8 + 1


class _AsCuda(stock._OnCpu):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        if function is torch.Tensor.to and len(args) > 1 and str(args[1]).startswith("cuda"):
            args = (args[0], "cpu", *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


@contextlib.contextmanager
def pretending_cuda():
    """Megatron is told that there is a GPU, and nobody else."""

    def is_available():
        return sys._getframe(1).f_globals["__name__"] == "megatron.training.initialize"

    idle = "synchronize set_device empty_cache current_stream Stream stream manual_seed reset_peak_memory_stats"
    idle += " get_rng_state set_rng_state"
    memory = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used"
    cuda = {name: mock.MagicMock() for name in idle.split()} | dict.fromkeys(memory.split(), lambda *_: 0)
    cuda |= {"is_available": is_available, "current_device": lambda: "cpu", "is_current_stream_capturing": bool}
    cuda["device_count"] = is_available
    cuda["get_device_properties"] = lambda *_: SimpleNamespace(major=9, minor=0, total_memory=1 << 34, name="none")
    cuda["memory_stats"] = lambda: {"allocated_bytes.all.peak": 0, "reserved_bytes.all.peak": 0}
    torch.distributed.init_process_group("gloo")
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch("megatron.training.initialize._compile_dependencies"),
            mock.patch("megatron.core.tensor_parallel.model_parallel_cuda_manual_seed"),
            mock.patch("megatron.training.training.warmup_training_kernels", create=True),
            mock.patch("megatron.training.training.set_jit_fusion_options", create=True),
            mock.patch("megatron.core.tensor_parallel.random._CUDA_RNG_STATE_TRACKER", mock.MagicMock()),
            mock.patch("megatron.core.tensor_parallel.random._CUDA_RNG_STATE_TRACKER_INITIALIZED", True),
            mock.patch.multiple(torch.cuda, **cuda),
            stock._rope_cache_with_a_device_number(),
            torch.compiler.set_stance("force_eager"),
            _AsCuda(),
        ):
            stack.enter_context(patch)
        yield


def evaluate(engine):
    (scored,) = engine.score([TEXT[:1].tolist()], [TEXT[1:].tolist()])
    rollouts = rl.rollout(engine, ["1 2 3"], sampling_params=SamplingParams.greedy(max_tokens=4))
    hits = [a == b for a, b in zip(rollouts.tokens[0], [4, 5, 6, 7], strict=False)]
    return {"our loss": [-value for value in scored.generated_log_probs], "counting": hits}


def forward_step(_, model):
    def loss(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return model(TEXT[None, :-1], torch.arange(16)[None], None, labels=TEXT[None, 1:]), loss


def datasets(sizes, vp_stage=None):
    return [range(size) for size in sizes]


def main():
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, global_vars, pretrain
    from megatron.training.arguments import parse_and_validate_args

    datasets.is_distributed = True
    args = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_run_config(config)
    hooks = rl.pretrain_hooks(evaluate, kv_cache_tokens=256, softmax_over_padding=True)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, **hooks)


if __name__ == "__main__":
    with pretending_cuda():
        main()
