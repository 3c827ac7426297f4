"""What the tests of hybrid models do on each rank."""

from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from support import stock_hybrids
from support import stock_megatron as stock
from support.checkpoint_runs import COUNT, PROMPT

import megaroll
from megaroll import SamplingParams, rl


def attached_output(model):
    """The greedy output of an engine on a live model, which its training pass must have too."""
    with megaroll.attach(model, vocab_size=stock.VOCAB_SIZE, kv_cache_tokens=256) as engine:
        (result,) = engine.generate([PROMPT], sampling_params=SamplingParams.greedy(max_tokens=COUNT, ignore_eos=True))
    with torch.enable_grad():
        (values,) = rl.log_probs(model, [PROMPT], [result.generated_tokens])
        values.sum().backward()
    assert values.tolist() == result.generated_log_probs
    assert all(parameter.grad is not None for parameter in model.parameters())
    return [result.generated_tokens, result.generated_log_probs]


def reshard(source, args, dest):
    """Stock ranks load an iteration on the layout of `args`, and save it in both formats. Returns `attached_output`."""
    with stock_hybrids.on_cpu(**{name: size for name, size in args.items() if name.endswith("model_parallel_size")}):
        model = stock_hybrids.build(args, seed=1)
        stock.load_dist(model, source)
        stock.save_dist(model, args, Path(dest, "torch_dist"))
        name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
        if parallel_state.get_pipeline_model_parallel_world_size() > 1:
            name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
        stock.save_legacy(model.state_dict_for_save_checkpoint(), args, Path(dest, "legacy"), 1, name)
        dist.barrier()
        return attached_output(model)
