"""What Transformer Engine adds to a checkpoint, rebuilt as its source writes it: it needs CUDA to run."""

import io
import os
import pickle
import re
import sys
import types

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, greedy

import megaroll
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.megatron import torch_dist

ARGS = stock.MOE_ARGS | {"moe_layer_freq": [0, 1], "add_bias_linear": True, "qk_layernorm": True}
FLOAT8_MODULE = "transformer_engine.pytorch.tensor.float8_tensor"
STATEFUL = re.compile(r"(.*\.(linear_(qkv|proj|fc1|fc2)|(q|k|final|pre_mlp)_layernorm))\.weight\d*")


class Recipe:
    """In the place of TE's recipe object. Unpickling it makes a folder."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def extra_state(form, mark):
    """The result of `get_extra_state`, by release: with FP8 scales, or without FP8."""
    state = {"recipe": Recipe(mark), "scale_fwd": torch.ones(3), "amax_history_fwd": torch.zeros(16, 3)}
    if form.startswith("1"):
        buffer = io.BytesIO()
        torch.save(state if form.endswith("fp8") else None, buffer)
        return buffer
    if form == "2.4":
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(pickle.dumps(state if form.endswith("fp8") else None)), dtype=torch.uint8)


def te_state_dict(state, extra):
    """Norms are fused into the linear layers after them, experts are grouped, and every module has extra state."""
    renamed = {}
    for name, tensor in state.items():
        if name.endswith("_extra_state"):
            continue
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        name = name.replace("layers.0.pre_mlp_layernorm.", "layers.0.mlp.linear_fc1.layer_norm_")
        name = re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.(weight|bias))", r"\2\1", name)
        renamed[name] = tensor
        if found := STATEFUL.fullmatch(name):
            renamed[f"{found[1]}._extra_state"] = extra
    renamed["decoder.layers.0.self_attention.core_attention._extra_state"] = extra
    renamed["decoder.layers.1.self_attention.core_attention.fused_attention._extra_state"] = extra
    return renamed


@pytest.mark.parametrize("form", ["1.x", "1.x fp8", "2.0", "2.0 fp8", "2.4"])
def test_extra_state_is_never_read(form, trained, legacy, tmp_path):
    source, mark = trained(ARGS), tmp_path / "mark"
    extra = extra_state(form, mark)
    state = te_state_dict(source.state, extra)
    assert "decoder.layers.1.mlp.experts.linear_fc1.bias7" in state
    assert greedy(legacy(state, **ARGS)) == source.output

    # TEGroupedMLP's sharded keys are SequentialMLP's. Only the norm before experts has another key.
    with stock.on_cpu():
        sharded = stock.sharded(stock.build(ARGS))
        for value in sharded["model"].values():
            value.key = value.key.replace("layers.1.mlp.linear_fc1.layer_norm_", "layers.1.pre_mlp_layernorm.")
            if isinstance(value, ShardedObject):
                value.data = extra
        for name in ("decoder.final_layernorm", "decoder.layers.0.self_attention.core_attention"):
            sharded["model"][name] = ShardedObject(f"{name}._extra_state", extra, (1,), (0,))
        folder = stock.start_iteration(tmp_path / "dist", 1)
        dist_checkpointing.save(sharded | {"args": ARGS}, str(folder))
    assert "decoder.layers.1.pre_mlp_layernorm.weight" in torch_dist.open_torch_dist(folder)[0]
    assert greedy(folder) == source.output

    with megaroll.load(source.run, device="cpu") as engine:
        engine.update_weights({name: -value if name.endswith("weight3") else value for name, value in state.items()})
        params = megaroll.SamplingParams.greedy(max_tokens=8, ignore_eos=True)
        assert engine.generate([PROMPT], sampling_params=params)[0].generated_log_probs != source.output[1]
        engine.update_weights(state)
        assert engine.generate([PROMPT], sampling_params=params)[0].generated_log_probs == source.output[1]
    assert not mark.exists()


class Float8Tensor:
    """Pickles as TE's does: through a class method, or in its newest releases through a function."""

    def __init__(self, tensor, through_function):
        self._parts = (tensor.to(torch.float8_e4m3fn).view(torch.uint8), 7, torch.ones(1), tensor.dtype, tensor.shape)
        self._through_function = through_function

    @classmethod
    def _make_in_reduce_ex(cls, *parts):
        raise AssertionError("code from a checkpoint ran")

    def __reduce_ex__(self, protocol):
        return _make_float8_tensor_in_reduce_ex if self._through_function else self._make_in_reduce_ex, self._parts


def _make_float8_tensor_in_reduce_ex(*parts):
    raise AssertionError("code from a checkpoint ran")


@pytest.fixture(params=[False, True], ids=["method", "function"])
def quantized(request, monkeypatch):
    module = types.ModuleType(FLOAT8_MODULE)
    for member in (Float8Tensor, _make_float8_tensor_in_reduce_ex):
        monkeypatch.setattr(member, "__module__", FLOAT8_MODULE)
        setattr(module, member.__name__, member)
    for name in (FLOAT8_MODULE, "transformer_engine"):
        monkeypatch.setitem(sys.modules, name, module)
    return lambda tensor: Float8Tensor(tensor, request.param)


def test_fp8_parameters_in_a_legacy_file_are_refused_by_name(trained, legacy, quantized):
    state = te_state_dict(trained(ARGS).state, None)
    name = "decoder.layers.1.mlp.experts.linear_fc2.weight0"
    with pytest.raises(UnsupportedError, match=f"{name} in .* no plain tensor; Transformer Engine"):
        greedy(legacy(state | {name: quantized(state[name])}, **ARGS))


def test_fp8_parameters_in_a_torch_dist_chunk_are_refused(run, quantized):
    """Before 0.17, megatron-core pickles whatever a tensor's `to("cpu")` returns."""
    index = run / "iter_0000001" / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    key = next(key for key in metadata.storage_data if key.fqn.endswith("linear_proj.weight"))
    place = metadata.storage_data[key]
    with open(index.with_name(place.relative_path), "r+b") as file:
        file.seek(place.offset)
        tensor = torch.load(io.BytesIO(file.read(place.length)))
        buffer = io.BytesIO()
        torch.save(quantized(tensor), buffer)
        place.offset = file.seek(0, os.SEEK_END)
        place.length = file.write(buffer.getvalue())
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(UnsupportedError, match="no plain tensor; Transformer Engine"):
        greedy(run)


def test_bare_fp8_bytes_are_refused(trained, legacy):
    """They mean nothing without their scales."""
    name = "decoder.layers.0.mlp.linear_fc2.weight"
    with pytest.raises(UnsupportedError, match="float8_e4m3fn"):
        greedy(legacy(trained().state | {name: trained().state[name].to(torch.float8_e4m3fn)}))
