"""A saved adapter, checked against a model and read into Megatron's fused layers."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError, InvalidInputError, UnsupportedError
from megaroll.base.rounding import cdiv
from megaroll.checkpoints.adapter_formats import Pair, SavedAdapter, open_adapter
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES
from megaroll.checkpoints.huggingface.row_orders import fused_rows
from megaroll.checkpoints.lazy import LazyTensor, as_bytes, row_blocks
from megaroll.models.architecture import Architecture
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.recurrent import DeltaNetMixer
from megaroll.models.lora.slots import EMBEDDING, HEAD, AdapterWeights, output_parts
from megaroll.models.parallel import collectives
from megaroll.models.shapes import tensor_shapes
from megaroll.ops.adapters import LowRank, Part

_WRONG_BASE = "It is for another base model; load the model that it was trained on."


def read_adapter(folder: Path, architecture: Architecture, max_rank: int, max_added_tokens: int) -> AdapterWeights:
    """Every limit is checked before a factor is read."""
    saved = open_adapter(folder, tensor_shapes(architecture))
    if not saved.pairs:
        raise CheckpointError(f"{folder} holds no LoRA factors; save the adapter again.")
    largest = max(saved.pairs, key=lambda pair: pair.a.shape[0])
    if (rank := largest.a.shape[0]) > max_rank:
        raise InvalidInputError(f"{largest.label} has rank {rank}, but max_lora_rank is {max_rank}; raise it.")
    added = _added_rows(saved, architecture, max_added_tokens)
    num_added = added[HEAD].shape[0] if added else 0
    modules = _by_module(saved, architecture, num_added)

    factors = {name: _fuse(pairs, architecture) for name, pairs in sorted(modules.items())}
    inputs, outputs = (_read(name, added[name]) if added else None for name in (EMBEDDING, HEAD))
    if outputs is not None and (head := factors.get(HEAD)) is not None:
        factors[HEAD], outputs = _merge_added_rows(head, outputs, architecture.vocab_size)
    outputs = None if outputs is None else outputs.float()
    digest = _digest(factors, [inputs, outputs])
    return AdapterWeights(digest=digest, factors=factors, added_inputs=inputs, added_outputs=outputs)


def check_tables(folder: Path, model: LanguageModel) -> None:
    """An adapter may bring a copy of the model's embeddings, but we would not use one that was trained.

    A rank sees only its own rows of the vocabulary, so this may raise on some ranks and not on others.
    """
    for name, table in open_adapter(folder).tables.items():
        _check_table(model, name, table)


def _added_rows(saved: SavedAdapter, architecture: Architecture, most: int) -> dict[str, LazyTensor]:
    size, added = architecture.vocab_size, dict(saved.added_rows)
    for name, table in [*saved.tables.items(), *added.items()]:
        if table.shape[1:] != (architecture.hidden_size,):
            raise CheckpointError(
                f"Its {name} is {list(table.shape)}, and the model's {[size, architecture.hidden_size]}. {_WRONG_BASE}"
            )
        if name not in added and table.shape[0] < size:
            raise _fewer_tokens(name, table.shape[0], size)
        if name not in added and table.shape[0] > size:
            added[name] = table.rows(size, table.shape[0] - size)
    if not any(rows.shape[0] for rows in added.values()):
        return {}
    if architecture.tied_embeddings:
        added = dict.fromkeys((EMBEDDING, HEAD), next(iter(added.values()))) | added
    if len(added) < 2 or added[EMBEDDING].shape != added[HEAD].shape:
        raise CheckpointError(
            "Its embeddings and output layer add different tokens; save it with save_embedding_layers=True."
        )
    if (count := added[HEAD].shape[0]) > most:
        raise InvalidInputError(f"It adds {count} tokens, but max_lora_extra_vocab is {most}; raise it.")
    return added


def _by_module(saved: SavedAdapter, architecture: Architecture, num_added: int) -> dict[str, list[Pair]]:
    shapes, modules = tensor_shapes(architecture), dict[str, list[Pair]]()
    for pair in saved.pairs:
        found = pair.b.shape[0], pair.a.shape[1]
        if pair.module in (EMBEDDING, HEAD):
            expected = _table_shape(pair, architecture, num_added)
        elif (shape := shapes.get(f"{pair.module}.weight")) is not None:
            parts = output_parts(architecture, pair.module, shape[0])
            if pair.part == 1 and pair.module.endswith("linear_fc1") and not parts.any():  # it has no gate
                pair = pair._replace(part=0)
            expected = shape[0] if pair.part is None else len(_rows_of(pair, architecture, parts)), shape[1]
        else:
            raise CheckpointError(f"The model has no layer for its {pair.label}. {_WRONG_BASE}")
        if found != expected:
            raise CheckpointError(f"Its {pair.label} is {list(found)}, and the model's {list(expected)}. {_WRONG_BASE}")
        others = modules.setdefault(pair.module, [])
        if any(None in (pair.part, other.part) or other.part == pair.part for other in others):
            raise CheckpointError(f"It adapts {pair.module} twice, once as {pair.label}. {_WRONG_BASE}")
        others.append(pair)
    layers = {name.split(".")[2] for name in modules if name.startswith("decoder.")}
    are_alike = architecture.experts is None and not architecture.blocks
    if saved.covers_all_layers and are_alike and 0 < len(layers) < architecture.num_layers:
        raise CheckpointError(f"It has {len(layers)} layers, and the model {architecture.num_layers}. {_WRONG_BASE}")
    return modules


def _table_shape(pair: Pair, architecture: Architecture, num_added: int) -> tuple[int, int]:
    """The outputs and inputs that factors of the embeddings or the head must have. Padding rows may be among them."""
    outputs, inputs = pair.b.shape[0], pair.a.shape[1]
    tokens, width = (inputs, outputs) if pair.module == EMBEDDING else (outputs, inputs)
    hidden, needed = architecture.hidden_size, architecture.vocab_size + num_added
    if tokens < architecture.vocab_size and width == hidden:
        raise _fewer_tokens(pair.label, tokens, architecture.vocab_size)
    if not needed <= tokens <= architecture.padded_vocab_size:
        tokens = needed
    return (hidden, tokens) if pair.module == EMBEDDING else (tokens, hidden)


def _fewer_tokens(label: str, count: int, vocab_size: int) -> CheckpointError:
    return CheckpointError(
        f"Its {label} has {count:,} tokens, and the model {vocab_size:,}. If resize_token_embeddings cut the "
        "vocabulary's padding off before training, merge the adapter into the resized model and load that; "
        "if not, load the model that it was trained on."
    )


def _check_table(model: LanguageModel, name: str, table: LazyTensor) -> None:
    if not (model.pre_process if name == EMBEDDING else model.post_process):
        return
    module: Any = model.embedding.word_embeddings if name == EMBEDDING else model.output_layer
    if (matrix := module.matrix) is None:  # asleep without its weights
        raise InvalidInputError(
            "Its embeddings cannot be compared with the model's; give the engine its weights first."
        )
    group = model.pg_collection.tp
    count = cdiv(model.architecture.padded_vocab_size, collectives.size_of(group))
    first = count * collectives.rank_in(group)
    if (count := min(count, model.architecture.vocab_size - first)) <= 0:
        return
    for rows in row_blocks(count, 4 * count * table.shape[1]):
        ids = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=model.device)
        ours, theirs = model.kernels.embed(matrix, ids).cpu(), table.rows(first, count).read(rows)
        precision = model.config.params_dtype  # either side may have been rounded
        if module.operand_precision is not None:  # ours are rounded further, so round theirs in the same way
            rounded = model.kernels.empty_matrix(len(theirs), theirs.shape[1], matrix.dtype, False, module.operands)
            rounded.write(0, theirs)
            theirs = model.kernels.embed(rounded, ids - rows.start)
        if not (torch.equal(ours.to(theirs.dtype), theirs) or torch.equal(ours.to(precision), theirs.to(precision))):
            raise CheckpointError(
                f"Its {name} differs from the model's, so it was trained in full or is for another base model; "
                "merge the adapter into its base model, and load that."
            )


def _fuse(pairs: list[Pair], architecture: Architecture) -> LowRank:
    """One module's pairs: the first factors stacked, and each second one in its own rows of the fused layer."""
    name, pairs = pairs[0].module, sorted(pairs, key=lambda pair: pair.part or 0)
    firsts, seconds = [_read(pair.label, pair.a) for pair in pairs], [_read(pair.label, pair.b) for pair in pairs]
    if fused_rows(architecture, pairs[0].label.rpartition(".")[2]) and name.endswith(".in_proj"):
        return _side_by_side(pairs, firsts, seconds, architecture)
    if not name.endswith(("linear_qkv", "linear_fc1")):
        return LowRank(firsts[0], seconds[0], (Part(0, len(firsts[0]), pairs[0].scale),))
    heads = (
        architecture.num_attention_heads * (1 + architecture.attention_output_gate) + 2 * architecture.num_query_groups
    )
    gated = 2 if architecture.gated_linear_unit else 1
    outputs = heads * architecture.kv_channels if name.endswith("qkv") else gated * architecture.ffn_hidden_size
    of_rows, parts, first_rank = output_parts(architecture, name, outputs), [Part()] * 3, 0
    dtype = seconds[0].dtype if len({each.dtype for each in seconds}) == 1 else torch.float32
    b = torch.zeros(outputs, max(map(len, firsts)), dtype=dtype, device="cpu")
    for pair, second in zip(pairs, seconds, strict=True):
        rank = second.shape[1]
        if pair.part is None:
            rows = np.arange(outputs) if pair.interleaved else np.argsort(of_rows, kind="stable")
            parts = [Part(0, rank, pair.scale)] * 3
        else:
            rows, parts[pair.part] = _rows_of(pair, architecture, of_rows), Part(first_rank, rank, pair.scale)
        b[torch.from_numpy(rows), :rank] = second.to(dtype)
        first_rank += rank
    return LowRank(torch.cat(firsts), b, tuple(parts))


def _rows_of(pair: Pair, architecture: Architecture, parts: np.ndarray) -> np.ndarray:
    """Those of the fused layer that a projection has, in its order. `parts` are from `output_parts`."""
    runs = fused_rows(architecture, pair.label.rpartition(".")[2])
    return np.flatnonzero(parts == pair.part) if runs is None else np.concatenate(runs)


def _side_by_side(
    pairs: list[Pair], firsts: list[Tensor], seconds: list[Tensor], architecture: Architecture
) -> LowRank:
    """A delta net has more projections than the kernels have parts. They become one, with zeros off the diagonal."""
    a = torch.cat(firsts)
    b = torch.zeros(DeltaNetMixer.shape(architecture).width, len(a), dtype=torch.float32, device="cpu")
    for pair, second, columns in zip(pairs, seconds, b.split(list(map(len, firsts)), 1), strict=True):
        columns[torch.from_numpy(_rows_of(pair, architecture, np.zeros(0)))] = second.float() * pair.scale
    return LowRank(a, b, (Part(0, len(a), 1.0),))


def _merge_added_rows(head: LowRank, added: Tensor, vocab_size: int) -> tuple[LowRank, Tensor]:
    """The head's factors for the model's own tokens, and the `added` rows with their share of the product in them."""
    added, b = added.double(), head.b[vocab_size : vocab_size + len(added)].double()
    for column, row in zip(b.T, head.a.double(), strict=True):
        added += head.parts[0].scale * column[:, None] * row  # a matrix product's order would vary by machine
    return head._replace(b=head.b[:vocab_size]), added


def _read(label: str, tensor: LazyTensor) -> Tensor:
    if tensor.dtype not in WEIGHT_DTYPES:
        raise UnsupportedError(f"{label} is stored as {tensor.dtype}; save it in bfloat16, float16 or float32.")
    value = tensor.read()
    if not torch.stack(value.aminmax()).isfinite().all():
        raise CheckpointError(f"{label} holds NaN or infinity; check the training run.")
    return value


def _digest(factors: Mapping[str, LowRank], others: list[Tensor | None]) -> bytes:
    tensors = [tensor for a, b, _ in factors.values() for tensor in (a, b)] + [t for t in others if t is not None]
    outline = [(name, each.parts) for name, each in factors.items()], [(t.shape, t.dtype) for t in tensors]
    digest = hashlib.sha256(repr(outline).encode())
    for tensor in tensors:
        digest.update(as_bytes(tensor.contiguous()))
    return digest.digest()
