"""As `model.external_lib`, this lets verl's Megatron engine run on a CPU.

Megatron-Bridge needs CUDA, so the model is built here: unmodified megatron-core with its local spec. The process
groups, DistributedDataParallel, the distributed optimizer and the rest of verl's engine are the real ones.
"""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from support import stock_megatron
from verl.workers.engine.megatron import transformer_impl

import megaroll

Engine = transformer_impl.MegatronEngine


def _never_read(_):
    raise AssertionError("The weights were exported.")
    yield


def _build_tf_config(self):
    self.is_value_model = self.share_embeddings_and_output_weights = False
    self.param_dtype = torch.float32
    self.tf_config = self.provider = self.peft_cls = None
    self.vanilla_bridge = True
    self.bridge = SimpleNamespace(export_weights=_never_read)


def _build_megatron_module(self):
    theirs = self.model_config.hf_config
    args = stock_megatron.LLAMA_ARGS | self.engine_config.override_transformer_config
    args |= {"hidden_size": theirs.hidden_size, "ffn_hidden_size": theirs.intermediate_size}
    args |= {"padded_vocab_size": theirs.vocab_size, "max_position_embeddings": theirs.max_position_embeddings}
    args |= {"layernorm_epsilon": theirs.rms_norm_eps, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    del args["attention_backend"]
    model = stock_megatron.build(args, seed=None)
    values = dict(megaroll.rl.training_model(self.model_config.local_path).named_parameters())
    for name, parameter in model.named_parameters():
        parameter.data.copy_(values[name])
    self.tf_config = model.config
    if self.engine_config.forward_only:
        return [model]
    options = {"use_distributed_optimizer": True, "bucket_size": 8000, **self.engine_config.override_ddp_config}
    return [DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)]


def _type_as_on_cuda(tensor, *wanted):
    return tensor.to(*wanted) if wanted else "torch.cuda.FloatTensor"


def _on_cpu(method):
    @functools.wraps(method)
    def call(*arguments, **options):
        with (
            mock.patch("torch.cuda.current_device", lambda: "cpu"),
            mock.patch("torch.cuda.synchronize"),
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
            mock.patch.object(torch.Tensor, "type", _type_as_on_cuda),
            mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", mock.MagicMock()),
            stock_megatron._OnCpu(),
        ):
            return method(*arguments, **options)

    return call


Engine._build_tf_config = _build_tf_config
Engine._build_megatron_module = _build_megatron_module
Engine.initialize = _on_cpu(Engine.initialize)
Engine.train_batch = _on_cpu(Engine.train_batch)
transformer_impl.MegatronCheckpointManager = mock.Mock()  # which needs the bridge
