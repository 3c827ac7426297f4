"""The structs of csrc/abi.h, field for field."""

import ctypes
from typing import Any

import torch

PRECISIONS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BFLOAT16_PAIRS = 3
INT8_QUADS = 4
FUNCTIONS = ("identity", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu", "exp", "sigmoid", "tanh")
SCORINGS = ("softmax_after_topk", "softmax_before_topk", "sigmoid")
PAGE = 16

_pointer = ctypes.c_void_p
_int = ctypes.c_int64
_real = ctypes.c_double


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


Matrix = _struct("Matrix", (_pointer, "data"), (_int, "outputs inputs precision gated leaves dot"))
Norm = _struct("Norm", (_pointer, "weight bias"), (_int, "enabled centered"), (_real, "epsilon weight_offset"))
Activation = _struct("Activation", (_int, "function gated"), (_real, "clamp linear_offset"))
Heads = _struct("Heads", (_pointer, "data"), (_int, "token_stride group_stride"))
Cache = _struct(
    "Cache", (_pointer, "data"), (_int, "page_stride groups head_size block_size precision dot latent_size")
)
Tokens = _struct("Tokens", (_pointer, "positions table_starts tables"))

_rows = (_pointer, "rows")
_out = (_pointer, "out")
Pack = _struct("Pack", _rows, (Matrix, "matrix"), (_pointer, "source"), (_int, "first_row"))
Embed = _struct("Embed", _rows, (Matrix, "table"), (_pointer, "ids"), (_int, "first_id"), _out)
Linear = _struct(
    "Linear",
    _rows,
    (Matrix, "matrix"),
    (_pointer, "x bias residual"),
    (_int, "leaves"),
    (Activation, "activation"),
    _out,
    (_int, "x_stride out_stride"),
)
HeadLinear = _struct("HeadLinear", (_pointer, "rows matrices x"), (_int, "heads head_size"), _out)
Normalize = _struct("Normalize", _rows, (Norm, "norm"), (_pointer, "x"), (_int, "width"), _out)
Activate = _struct("Activate", _rows, (Activation, "activation"), (_pointer, "x"), (_int, "width"), _out)
Gather = _struct("Gather", _rows, (_pointer, "x select"), (_int, "width"), _out)
Store = _struct(
    "Store",
    _rows,
    (Heads, "queries keys values"),
    (_int, "heads_per_group"),
    (Norm, "query_norm key_norm"),
    (_pointer, "cos_sin"),
    (_int, "pairs interleaved"),
    (Cache, "cache"),
    (Tokens, "tokens"),
)
Attend = _struct(
    "Attend",
    (_pointer, "rows select"),
    (Heads, "queries"),
    (_int, "heads_per_group"),
    (Cache, "cache"),
    (Tokens, "tokens"),
    (_int, "window"),
    (_real, "scale"),
    (_pointer, "sinks out scores"),
    (_int, "max_scores only_scores"),
    (_real, "softcap"),
)
Sample = _struct(
    "Sample",
    (_pointer, "rows metadata logits edited"),
    (_int, "logits_stride vocab_size softmax_size max_top"),
    (_pointer, "tokens top_tokens log_probs top_log_probs masks"),
    (_int, "masks_stride"),
)
Shrink = _struct("Shrink", (_pointer, "rows groups slots x"), (_int, "inputs leaves width"), _out)
Expand = _struct("Expand", (_pointer, "rows groups slots x tiles"), (_int, "width num_tiles outputs"), _out)
Add = _struct("Add", (_pointer, "rows x bias residual"), (_int, "width"), _out)
Scale = _struct("Scale", (_pointer, "rows x"), (_int, "width"), (_real, "factor"), _out)
Route = _struct(
    "Route",
    (_pointer, "rows logits expert_bias"),
    (_int, "num_experts topk scoring num_groups group_topk"),
    (_real, "scaling_factor"),
    (_pointer, "experts weights"),
    (_int, "group_best"),
)
GroupByExpert = _struct(
    "GroupByExpert",
    (_pointer, "rows experts weights"),
    (_int, "num_experts topk"),
    (_pointer, "starts tokens places row_weights"),
)
ExpertLinear = _struct(
    "ExpertLinear",
    (_pointer, "rows matrices starts"),
    (_int, "num_experts"),
    (_pointer, "x tokens biases row_weights"),
    (_int, "leaves"),
    (Activation, "activation"),
    _out,
)
CombineExperts = _struct(
    "CombineExperts",
    (_pointer, "rows outputs places experts weights biases shared x gate_weight"),
    (_int, "topk width"),
    _out,
)
Link = _struct("Link", (_pointer, "memory"), (_int, "rank size slot_floats spin_nanoseconds meetings"))
AllReduce = _struct("AllReduce", (_pointer, "rows link x bias residual"), (_int, "width"), _out)
AllGather = _struct("AllGather", (_pointer, "rows link x"), (_int, "width"), _out)
RowCopy = _struct("RowCopy", (_int, "rank from to count"))
AllToAll = _struct("AllToAll", (_pointer, "rows link own_rows x select copies"), (_int, "num_copies width"), _out)
PlanDispatch = _struct(
    "PlanDispatch",
    (_pointer, "rows link tokens starts"),
    (_int, "num_experts"),
    (_pointer, "local_starts counts inputs outputs"),
)
AddExpertBiases = _struct("AddExpertBiases", (_pointer, "rows starts biases row_weights"), (_int, "width"), _out)
CopyRuns = _struct(
    "CopyRuns",
    (_pointer, "rows x"),
    (_int, "x_row_stride x_run_stride"),
    _out,
    (_int, "out_row_stride out_run_stride runs length"),
)
RecurrentShape = _struct(
    "RecurrentShape", (_int, "delta groups heads key_size value_size taps channels first_query first_key first_value")
)
StateSlots = _struct("StateSlots", (_pointer, "data"), (_int, "stride"), (_pointer, "reads writes"))
ScanInputs = _struct("ScanInputs", (_pointer, "convolved decays strengths"))
_recurrent = _rows, (RecurrentShape, "shape"), (StateSlots, "slots")
Convolve = _struct(
    "Convolve",
    *_recurrent,
    (_pointer, "x"),
    (_int, "width first_channel first_step first_strength"),
    (_pointer, "weights bias log_rates step_bias out decays strengths"),
)
Scan = _struct("Scan", *_recurrent, (ScanInputs, "inputs"), (_pointer, "skips out"))
GatedNorm = _struct(
    "GatedNorm", _rows, (Norm, "norm"), (_pointer, "x gates"), (_int, "gate_stride groups size gates_first")
)
ScanGradient = _struct(
    "ScanGradient",
    *_recurrent,
    (ScanInputs, "inputs"),
    (_pointer, "starts out_grads state_grads query_grads key_grads value_grads decay_grads strength_grads"),
)
Position = _struct("Position", (_int, "op phase"))
MatrixProduct = _struct(
    "MatrixProduct", (_pointer, "a b c"), (_int, "rows columns depth a_row a_step b_step c_row accumulate")
)
MatrixProducts = _struct("MatrixProducts", (_pointer, "rows products"))
AttentionGradient = _struct(
    "AttentionGradient",
    (_pointer, "rows tokens starts shared queries keys values out_grads cos_sin sinks"),
    (_int, "groups heads head_size pairs interleaved causal window parts"),
    (_real, "scale"),
    (_pointer, "query_grads sink_grads key_grads value_grads"),
    (_real, "softcap"),
)
NormGradient = _struct(
    "NormGradient", _rows, (Norm, "norm"), (_pointer, "x grad"), (_int, "width parts"), (_pointer, "out weight_grads")
)
SwigluGradient = _struct("SwigluGradient", (_pointer, "rows x grad"), (_int, "width"), _out)
_softmax = (_int, "width vocab_size"), (_real, "scale"), _out
SoftmaxStatistics = _struct("SoftmaxStatistics", (_pointer, "rows logits"), *_softmax)
SoftmaxGradient = _struct("SoftmaxGradient", (_pointer, "rows logits terms"), *_softmax)

_IN_ORDER = [Pack, Embed, Linear, HeadLinear, Normalize, Activate, Gather, Store, Attend]
_IN_ORDER += [Sample, Shrink, Expand, Add, Scale]
_IN_ORDER += [Route, GroupByExpert, ExpertLinear, CombineExperts]
_IN_ORDER += [MatrixProducts, AttentionGradient, NormGradient, SwigluGradient, SoftmaxStatistics, SoftmaxGradient]
_IN_ORDER += [AllReduce, AllGather, AllToAll, PlanDispatch, AddExpertBiases]
_IN_ORDER += [CopyRuns, Convolve, Scan, GatedNorm, ScanGradient]
KINDS = {struct: kind for kind, struct in enumerate(_IN_ORDER)}
