"""What each of two ranks runs for tests/toolkit/rl/test_ranks.py: `rl_ranks.py FOLDER` writes results there."""

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_block import TransformerBlock
from support import forked, stock_megatron, training
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE

import megaroll
from megaroll import SamplingParams, rl
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.models import compat, weights
from megaroll.models.parallel import resharding

RANK = int(os.environ.get("RANK", 0))
FOLDER = Path(*sys.argv[1:2])  # of no use where the tests import this file
SMALL = {"kv_cache_tokens": 1024}
SAMPLED = SamplingParams(n=2, max_tokens=6, temperature=TEMPERATURE, logprobs_mode="scaled")
LAYOUTS = {"tp": {"tensor_parallel": 2}, "pp": {"pipeline_parallel": 2}, "ep": {"expert_parallel": 2}, "dp": {}}
STOCK_LAYOUTS = {
    "tp": {"tensor_model_parallel_size": 2},
    "pp": {"pipeline_model_parallel_size": 2},
    "vpp": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
    "ep": {"expert_model_parallel_size": 2},
    "tp-ep": {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1},
    "dp": {},
}


def trainer(name, layout):
    return rl.training_model(FOLDER / name, **LAYOUTS[layout])


@contextlib.contextmanager
def stock(name, layout, spec=None, **settings):
    """This rank's chunks of a stock GPTModel, which Megatron itself fills from the checkpoint."""
    sizes = STOCK_LAYOUTS[layout]
    with stock_megatron.on_cpu(**sizes), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.current_stream"))
        if spec is not None:
            stack.enter_context(mock.patch.object(stock_megatron, "get_gpt_decoder_block_spec", spec))
        stages, count = sizes.get("pipeline_model_parallel_size", 1), 1 + (layout == "vpp")
        chunks = [
            stock_megatron.build(
                MODELS[name] | sizes | settings,
                pre_process=index == 0 and (stages == 1 or RANK == 0),
                post_process=index == count - 1 and (stages == 1 or RANK == 1),
                vp_stage=index if count > 1 else None,
            )
            for index in range(count)
        ]
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        sharded = {str(index): chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(chunks)}
        state = dist_checkpointing.load(sharded, str(FOLDER / name / "iter_0000000"))
        for index, chunk in enumerate(chunks):
            chunk.load_state_dict(state[str(index)])
        with torch.enable_grad():
            yield chunks


def gradient_error(model, expected, scale=1):
    errors = []
    for shard in weights.shards(LiveModel(model).differentiable()):
        if shard.name in expected:
            whole, (rows, columns) = expected[shard.name], shard.part
            part = whole.view(len(whole), -1)[[row for run in rows for row in run], columns.start : columns.stop]
            grad = getattr(shard.tensor, "main_grad", shard.tensor.grad)
            errors.append(training.relative_error(grad.view(part.shape) * scale, part))
    return max(errors)


def exact(name, layout):
    model = trainer(name, layout)
    with megaroll.attach(model, **SMALL) as engine:
        return training.train(model, engine, own=RANK * (layout == "ep"))


def separate(name, trainer_layout, engine_layout, steps):
    model = trainer(name, trainer_layout)
    with megaroll.load(FOLDER / name, **LAYOUTS[engine_layout], **SMALL) as engine:
        return training.train(model, engine, steps, lambda: engine.update_weights(model))


def gradients(name, layout, model=None):
    """Two calls before one backward pass. Replicas split the batch."""
    model, replicas = model or trainer(name, layout), 2 if layout in ("dp", "ep") else 1
    expected = torch.load(FOLDER / f"{name}.pt")
    prompts, continuations, factors, wanted = (
        part[RANK % replicas :: replicas] for part in (*training.batch(), expected["values"])
    )
    values = []
    for part in (slice(1), slice(1, None)):
        values += rl.log_probs(
            model, prompts[part], continuations[part], temperature=TEMPERATURE, vocab_size=VOCAB_SIZE
        )
    training.weighted(values, factors).backward()
    rl.finalize_grads(model)
    return max(
        gradient_error(model, expected["grads"], replicas),
        training.relative_error(torch.cat(values), torch.cat(wanted)),
    )


def on_stock(name, layout):
    """Attached to stock chunks: the gradients, and the mismatch with `rl.log_probs` before and after a lone write."""
    with stock(name, layout) as chunks, megaroll.attach(chunks, vocab_size=VOCAB_SIZE, **SMALL) as engine:
        found = {"gradients": gradients(name, layout, chunks), "mismatch": [], "versions": [], "scores": []}
        for _ in range(2):
            rollouts = rl.rollout(engine, [list(range(20)), [3]], sampling_params=SAMPLED)
            values = rl.log_probs(chunks, rollouts.prompt_tokens, rollouts.tokens, temperature=TEMPERATURE)
            found["mismatch"].append([each.tolist() for each in values] != [s.log_probs for s in rollouts.samples])
            found["versions"].append(engine.weight_version)
            found["scores"].append(engine.score([list(range(20))], [[3]])[0].generated_log_probs)
            if RANK == 1:
                mlp = chunks[-1].decoder.layers[-1].mlp
                for name, parameter in mlp.named_parameters():
                    parameter.data.mul_(1.5 if "fc2" in name else 1)
        return found


def scheduled(name, layout, sequence_parallel):
    """`rl.layer_spec` under Megatron's own schedule, DistributedDataParallel and gradient step."""
    prompts, continuations, factors = training.batch()
    tokens, scales = torch.zeros(6, 33, dtype=torch.long), torch.zeros(6, 32)
    for row, (prompt, continuation, factor) in enumerate(zip(prompts, continuations, factors, strict=True)):
        tokens[row, : len(prompt + continuation)] = torch.tensor(prompt + continuation)
        scales[row, len(prompt) - 1 :][: len(factor)] = factor

    def forward(batches, model):
        ids, scale = next(batches)
        losses = model(ids[:, :-1], torch.arange(32).expand(2, -1), None, labels=ids[:, 1:])
        return losses, lambda losses: (-(losses * scale).sum(), {})

    def spec(config, vp_stage, **_):
        return rl.layer_spec(config, vp_stage=vp_stage)

    with stock(name, layout, spec, sequence_parallel=sequence_parallel, batch_p2p_sync=False) as (chunk,):
        model = DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), chunk.train())
        chunk.config.finalize_model_grads_func = finalize_model_grads
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=zip(tokens.split(2), scales.split(2), strict=True),
            model=[model],
            num_microbatches=3,
            seq_length=32,
            micro_batch_size=2,
        )
        return gradient_error(model, torch.load(FOLDER / f"{name}.pt")["plain_grads"], 3)


def type_as_on_cuda(tensor, *wanted):
    """Megatron's optimizer asks a tensor's type by name."""
    return tensor.to(*wanted) if wanted else "torch.cuda.FloatTensor"


def distributed_optimizer(overlap):
    """A stock trainer at DP 2, once without rollouts and once with."""
    found = {"losses": [], "errors": [], "tokens": []}
    prompts, continuations, _ = training.batch()
    settings = {"use_distributed_optimizer": True, "overlap_param_gather": overlap}
    for rolling in (False, True):
        with stock("llama", "dp", hidden_dropout=0.1) as (chunk,), contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.Tensor, "type", type_as_on_cuda))
            torch.manual_seed(RANK)
            config = DistributedDataParallelConfig(overlap_grad_reduce=overlap, bucket_size=8000, **settings)
            model = DistributedDataParallel(chunk.config, config, chunk.train())
            optimizer = get_megatron_optimizer(
                OptimizerConfig(lr=1e-2, clip_grad=0, **settings), [model], use_gloo_process_groups=False
            )
            engine = rolling and stack.enter_context(
                megaroll.attach(model, vocab_size=VOCAB_SIZE, random_seed=0, **SMALL)
            )
            losses, results = [], []
            for _ in range(4):
                if engine:
                    results = engine.generate([[1, 2, 3]], sampling_params=SAMPLED)
                model.zero_grad_buffer()
                optimizer.zero_grad()
                loss = -training.stock_log_probs(model, [prompts[RANK]], [continuations[RANK]])[0].mean()
                assert chunk.training
                for result in results:  # that forward pass has gathered the parameters, if the engine had not
                    with torch.no_grad():
                        (theirs,) = training.stock_log_probs(model.eval(), [[1, 2, 3]], [result.generated_tokens])
                    model.train()
                    found["errors"].append((theirs - torch.tensor(result.generated_log_probs)).abs().max().item())
                    found["tokens"].append(result.generated_tokens)
                loss.backward()
                finalize_model_grads([model])
                if engine:  # here the gather is due, and must still be so after the step
                    engine.generate([[1]])
                optimizer.step()
                losses.append(loss.item())
            found["losses"].append(losses)
            found["version"] = engine and engine.weight_version
    return found


def under_ddp(name, layout):
    with stock(name, layout) as (chunk,):
        return gradients(name, layout, DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), chunk))


def idle_replica():
    model, prompts = trainer("moe", "ep"), [] if RANK else [[1, 2, 3], [4]]
    with megaroll.attach(model, **SMALL) as engine:
        params = SamplingParams(n=2, max_tokens=3)
        rollouts = rl.rollout(engine, prompts, sampling_params=params, environment=training.two_more_turns)
        with torch.no_grad():
            values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens)
        own = [
            (each * torch.tensor(sample.mask)).tolist() for each, sample in zip(values, rollouts.samples, strict=True)
        ]
        exact = own == [sample.log_probs for sample in rollouts.samples]
        refused = failure(rl.log_probs, model, rollouts.prompt_tokens, rollouts.tokens)
        return [len(rollouts.samples), len(engine.generate(prompts)), exact, refused]


def pieces(layout):
    with megaroll.load(FOLDER / "moe", **LAYOUTS[layout], **SMALL) as engine:
        return training.in_pieces(engine, 1, routed_experts=True)


def refusals():
    """Each goes wrong on one rank alone."""
    model = trainer("llama", "pp")
    good = {name: tensor * 2 for name, tensor in torch.load(FOLDER / "llama.pt")["weights"].items()}
    last = "decoder.layers.3.mlp.linear_fc2.weight"
    with megaroll.load(FOLDER / "llama", pipeline_parallel=2, **SMALL) as engine:
        before = engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs
        errors = [
            failure(engine.update_weights, good | {last: good[last] * torch.nan}),
            failure(engine.update_weights, good | ({last: good[last][1:]} if RANK else {})),
            failure(engine.update_weights, good if RANK else model),
            failure(engine.update_weights, FOLDER / "gpt"),
            failure(rl.log_probs, model, [[1]], [[2, RANK]]),
            failure(rl.log_probs, model, [[1]], [[2, 999 * RANK]]),
            failure(rl.save_checkpoint, model, FOLDER / "llama", 0),
        ]
        same = engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs == before and engine.weight_version == 0
        engine.update_weights(good)
        changed = engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs != before
    return {"errors": errors, "same": same, "changed": changed}


def out_of_memory(where, kind):
    """Rank 1 has no room, some way into an update or a save that takes several rounds."""
    model, calls = trainer("llama", "tp"), itertools.count()
    owner, name = {"storing": (weights, "store"), "sending": (weights.Shard, "value")}[where]
    real = getattr(owner, name)
    # The check for NaN reads every value first.
    first = 5 + (where == "sending" and kind == "live") * len(list(weights.shards(model)))

    def scarce(*arguments):
        if RANK == 1 and next(calls) >= first:
            raise torch.OutOfMemoryError("no room")
        return real(*arguments)

    with megaroll.load(FOLDER / "llama", pipeline_parallel=2, **SMALL) as engine:
        before = engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs
        with mock.patch.object(resharding, "_ROUND_ELEMENTS", 5000):
            with mock.patch.object(owner, name, scarce), pytest.raises(Exception, match="no room"):
                if kind == "save":
                    rl.save_checkpoint(model, FOLDER / "unfinished", 1)
                else:
                    engine.update_weights(model if kind == "live" else FOLDER / "llama")
            refusal = failure(engine.generate, [[1]])
            engine.update_weights(model)
        return [refusal, engine.weight_version, engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs == before]


def saved(name, layout):
    return str(rl.save_checkpoint(trainer(name, layout), FOLDER / f"{name}-{layout}", 5))


def failure(function, *arguments):
    try:
        function(*arguments)
    except megaroll.MegarollError as error:
        return str(error)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {}
    for call, *arguments in json.loads((FOLDER / "jobs.json").read_text()):
        results[json.dumps([call, *arguments])] = globals()[call](*arguments)
        forked.close_groups()
    (FOLDER / f"results.{RANK}.json").write_text(json.dumps(results))
    dist.barrier()


def layer_spec_in_virtual_stages():
    """On two ranks: the kinds of MLP in each chunk, all built from one spec that was told of no stage."""
    layout = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    experts = {"num_moe_experts": 4, "moe_layer_freq": [0, 1, 1, 0], "moe_router_load_balancing_type": "none"}
    sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "add_bias_linear": False}
    config = compat.TransformerConfig(
        attention_dropout=0.0, pipeline_dtype=torch.float32, use_cpu_initialization=True, **sizes, **layout, **experts
    )
    with stock_megatron.on_cpu(**layout):
        spec = rl.layer_spec(config)
        chunks = [TransformerBlock(config, spec, pre_process=False, post_process=False, vp_stage=v) for v in (0, 1)]
    return {layer.layer_number: layer.is_moe_layer for chunk in chunks for layer in chunk.layers}
