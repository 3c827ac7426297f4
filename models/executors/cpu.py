"""The CPU's fast path: layers recorded once as native programs, which then serve steps of every size.

Calling Megatron's modules costs more Python time in a decode step than reading the weights takes. A recording
returns to Python only for `call`, and for collectives whose ranks share no memory.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from megaroll.models.executors.buffers import Buffer, BufferPool
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.layers.core_attention import OUTPUT_GATE, CoreAttention
from megaroll.models.layers.decoder_layer import DecoderLayer, decoder_stack
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.linear import ColumnLinear, RowLinear, WholeLinear
from megaroll.models.layers.mlp import activation_of
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.recurrent_core import RecurrentCore
from megaroll.models.lora.active import Adapted
from megaroll.models.parallel import collectives
from megaroll.models.parallel.host import SharedMemory
from megaroll.models.state import State
from megaroll.ops.experts import Dispatch, Routing, SortedRows
from megaroll.ops.interface import Activation, HeadRows
from megaroll.ops.program import Program, Rows
from megaroll.ops.recurrence import ScanInputs
from megaroll.ops.recurrent_program import record_gated_norm, record_scan
from megaroll.ops.storage import PagedCache


@dataclass
class PendingProduct:
    """A `row_linear` that is not yet recorded, since an `add` can let the product's kernel add the residual."""

    x: Buffer | None
    linear: RowLinear
    result: Buffer | None = None  # takes the place of `x` once the product is recorded on its own


CpuValue = Buffer | PendingProduct


@runtime_checkable
class Recordable(Protocol):
    """A function for `call` that needs no return to Python."""

    group: collectives.Group  # `x` has the rows of these ranks, end to end

    def record(self, program: Program, rows: Rows, x: Tensor, out: Tensor, new: Callable[[int], Tensor]) -> None:
        """Add its operations to `program`. `new(width)` gives a buffer for what lies between them."""


class OutputRows(NamedTuple):
    """The tokens whose logits are wanted. The others are dropped once the last layer has stored its state."""

    rows: Rows
    tokens: Tensor  # int32: their indexes in the batch
    last_state: State | None


class CpuExecutor:
    """An `Executor` that records. It holds the addresses of `batch`'s tensors and of the weights.

    The caller fills those tensors, sets `num_tokens`, and calls `run`.
    """

    def __init__(
        self,
        max_tokens: int,
        batch: PagedBatch,
        outputs: OutputRows | None = None,
        adapters: Mapping[torch.nn.Module, Adapted] | None = None,
        shared_memory: SharedMemory | None = None,
    ) -> None:
        self.num_tokens = Rows()
        self._max_tokens = max_tokens
        self._batch = batch
        self._outputs = outputs
        self._adapters = adapters or {}
        self._link_for = (shared_memory or SharedMemory()).link_for
        self._buffers = BufferPool(max_tokens)
        # Apart from the others, since adapters leave the ranks that they lack unwritten.
        self._low_rank_buffers = BufferPool(max_tokens)
        self._steps: list[Callable[[], None]] = []
        self._routings: list[tuple[ExpertLayer, Routing]] = []
        self._open_program: Program | None = None

    def run(self) -> None:
        for step in self._steps:
            step()
        for layer, routing in self._routings:
            if layer.routes is not None:
                layer.routes.append(routing.experts[: routing.rows.value].long())

    @property
    def program(self) -> Program:
        """The program to which the next native operation is added."""
        if self._open_program is None:
            self._open_program = Program()
            self._steps.append(self._open_program.run)
        return self._open_program

    def record_python(self, rows: Rows, function: Callable[..., object], *tensors: Tensor) -> None:
        """Record a return to Python, for `function` of the tensors' rows in use."""

        def step() -> None:
            function(*(tensor[: rows.value] for tensor in tensors))

        self._open_program = None
        self._steps.append(step)

    def record_all_reduce(self, rows: Rows, partial: Tensor, group: collectives.Group) -> None:
        """In place."""

        def all_reduce(some: Tensor) -> None:
            if len(some):
                some.copy_(collectives.add_across(some, group))

        if (link := self._link_for(group)) is not None:
            link.all_reduce(self.program, rows, partial, partial)
        elif collectives.size_of(group) > 1:
            self.record_python(rows, all_reduce, partial)

    def new_input(self, width: int) -> Buffer:
        return self._buffers.new(self.num_tokens, width)

    def record_layers(
        self,
        hidden: CpuValue,
        layers: Iterable[DecoderLayer],
        final_norm: Norm | None,
        deepstack: Sequence[CpuValue] = (),
    ) -> Tensor:
        """Returns their `result`."""
        return self.result(decoder_stack(self, layers, hidden, final_norm, deepstack))

    def result(self, x: CpuValue) -> Tensor:
        """Where each run leaves `x`: the output rows if there are any, and else all tokens. Record nothing after it."""
        ready = self._ready(x)
        return (ready if self._outputs is None else self._output_rows(ready)).tensor

    def add(self, branch: CpuValue, residual: CpuValue | None) -> Buffer:
        if residual is None:
            return self._ready(branch)
        total = self._ready(residual)
        if isinstance(branch, PendingProduct) and branch.x is not None and branch.x is not total:
            x = branch.x
            branch.x = None
            x, total = self._same_rows(x, total)
            return self._record_product(x, branch.linear, total)
        term, total = self._same_rows(self._ready(branch), total)
        self.program.add(total.rows, term.tensor, None, total.tensor, total.tensor)
        return total.consume()

    def add_norm(self, branch: CpuValue, residual: CpuValue | None, norm: Norm) -> tuple[Buffer, Buffer]:
        total = self.add(branch, residual)
        return total, self.norm(total, norm)

    def norm(self, x: CpuValue, norm: Norm) -> Buffer:
        x = self._ready(x)
        out = self._buffers.new(x.rows, x.width)
        self.program.normalize(x.rows, x.tensor, norm.settings, out.tensor)
        return out

    def scale(self, x: CpuValue, factor: float) -> Buffer:
        x = self._ready(x)
        out = self._buffers.new(x.rows, x.width)
        self.program.scale(x.rows, x.tensor, factor, out.tensor)
        return out

    def column_linear(self, x: CpuValue, linear: ColumnLinear, activation: Activation | None = None) -> Buffer:
        x = self._ready(x)
        matrix = linear.matrix
        gated = activation is not None and activation.gated
        out = self._buffers.new(x.rows, matrix.outputs // (2 if gated else 1))
        if linear not in self._adapters and (matrix.gated or not gated):
            self.program.linear(x.rows, x.tensor, matrix, out.tensor, bias=linear.bias, activation=activation)
            return out
        product = out if activation is None else self._buffers.new(x.rows, matrix.outputs)
        early_bias, late_bias = linear.biases
        self.program.linear(x.rows, x.tensor, matrix, product.tensor, bias=early_bias)
        self._record_adapters(x, linear, product)
        if late_bias is not None:
            self.program.add(x.rows, product.tensor, late_bias, None, product.tensor)
        if activation is not None:
            self.program.activate(x.rows, product.tensor, activation, out.tensor)
        return out

    def row_linear(self, x: CpuValue, linear: RowLinear) -> PendingProduct:
        return PendingProduct(self._ready(x), linear)

    def attention(self, qkv: CpuValue, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Buffer:
        qkv = self._ready(qkv).consume()
        assert qkv.rows is self.num_tokens, "attention needs all tokens; the block's `state` should name this layer"
        batch = self._batch
        cache = cast(PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        metadata = batch.metadata_for(core.state)
        heads = qkv.tensor.unflatten(1, (core.state.num_groups, -1, core.state.key_size))
        norms = (None if norm is None else norm.settings for norm in (query_norm, key_norm))
        self.program.store(qkv.rows, heads, batch.cos_sin_for(core.rope), cache, layer, metadata, *norms)
        return self._record_attend(heads, core)

    def latent_attention(
        self, queries: CpuValue, keys: CpuValue, core: CoreAttention, norm: Norm | None, up: ColumnLinear
    ) -> Buffer:
        keys = self._ready(keys).consume()
        assert keys.rows is self.num_tokens, "attention needs all tokens; the block's `state` should name this layer"
        batch = self._batch
        cache = cast(PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        of_keys, of_values = up.head_parts
        absorbed = self._record_heads(self._ready(queries), up, of_keys)
        heads, key = (each.tensor.unflatten(1, (1, -1, core.state.key_size)) for each in (absorbed, keys))
        cos_sin = batch.cos_sin_for(core.rope)
        settings = None if norm is None else norm.settings
        self.program.store_latent(
            keys.rows, heads, key, cos_sin, cache, layer, batch.metadata_for(core.state), settings
        )
        return self._record_heads(self._record_attend(heads, core), up, of_values)

    def split_gates(self, qkv: CpuValue, core: CoreAttention) -> tuple[Buffer, Buffer]:
        qkv = self._ready(qkv)
        width = core.num_heads * core.state.key_size
        rest, gates = self._buffers.new(qkv.rows, qkv.width - width), self._buffers.new(qkv.rows, width)
        whole, kept, taken = (each.tensor.unflatten(1, (core.state.num_groups, -1)) for each in (qkv, rest, gates))
        size = taken.shape[2]
        targets = kept[..., :size], taken, kept[..., size:]
        for source, target in zip(whole.tensor_split([size, 2 * size], 2), targets, strict=True):
            self.program.copy(qkv.rows, source, target)
        return rest, gates

    def gate(self, x: CpuValue, gates: CpuValue) -> Buffer:
        gates, x = self._same_rows(self._ready(gates), self._ready(x))
        both, out = self._buffers.new(x.rows, 2 * x.width), self._buffers.new(x.rows, x.width)
        for source, target in zip((gates, x), both.tensor.chunk(2, 1), strict=True):
            self.program.copy(x.rows, source.tensor[:, None], target[:, None])
        self.program.activate(x.rows, both.tensor, OUTPUT_GATE, out.tensor)
        return out

    def recur(self, projected: CpuValue, core: RecurrentCore) -> Buffer:
        x = self._ready(projected)
        assert x.rows is self.num_tokens and self._batch.states is not None
        recurrence = core.recurrence
        shape = recurrence.shape
        widths = shape.channels, shape.heads, shape.heads, shape.values
        *between, out = (self._buffers.new(x.rows, width) for width in widths)
        state = *self._batch.cache.recurrent[core.state], self._batch.states
        inputs = ScanInputs(*(each.tensor for each in between))
        record_scan(self.program, x.rows, x.tensor, recurrence, *state, inputs, out.tensor)
        record_gated_norm(self.program, x.rows, out.tensor, x.tensor, recurrence)
        is_last = self._outputs is not None and core.state is self._outputs.last_state
        return self._output_rows(out) if is_last else out

    def experts(self, x: CpuValue, layer: torch.nn.Module) -> Buffer:
        assert isinstance(layer, ExpertLayer)
        x = self._ready(x)
        link = self._link_for(layer.ep_group)
        if link is None and collectives.size_of(layer.ep_group) > 1:
            return self.call(lambda rows: layer(rows)[0], x, x.width)
        routing = self._record_routing(x, layer)
        hidden = x
        if layer.fc1_latent_proj is not None:
            x = self._record_whole_product(x, layer.fc1_latent_proj)
        topk = routing.settings.topk
        biases = _stacked([expert.linear_fc2.bias for expert in layer.experts.local_experts])
        outputs = self._buffers.new(x.rows, topk * x.width)  # a token accounts for `topk` sorted rows
        if link is None:
            self._record_local_experts(x.tensor, layer, routing.sorted_rows, outputs)
            self.record_all_reduce(x.rows, outputs.tensor, layer.expert_tp_group)
        else:
            self._record_remote_experts(x, layer, Dispatch(link, routing), biases, outputs)
            biases = None
        shared_output = gate_weight = None
        if (mlp := layer.shared_experts) is not None:
            activated = self.column_linear(hidden, mlp.linear_fc1, activation_of(mlp))
            shared = self._record_product(activated, mlp.linear_fc2, None, with_bias=False)
            shared_output = shared.tensor
            gate_weight = mlp.gate_weight
        out = self._buffers.new(x.rows, x.width)
        if layer.fc2_latent_proj is None:
            routing.combine(self.program, outputs.tensor, biases, shared_output, x.tensor, gate_weight, out.tensor)
            return out
        routing.combine(self.program, outputs.tensor, biases, None, x.tensor, None, out.tensor)
        return self._record_whole_product(out, layer.fc2_latent_proj, shared_output)

    def call(self, function: Callable[[Tensor], Tensor], x: CpuValue, width: int) -> Buffer:
        x = self._ready(x)
        out = self._buffers.new(x.rows, width)
        if not (isinstance(function, Recordable) and self._record_natively(function, x, out)):
            self.record_python(x.rows, lambda source, target: target.copy_(function(source)), x.tensor, out.tensor)
        return out

    def _record_natively(self, function: Recordable, x: Buffer, out: Buffer) -> bool:
        """False if its ranks share no memory."""
        held: list[Buffer] = []

        def new(width: int) -> Tensor:
            held.append(self._buffers.new(x.rows, width))
            return held[-1].tensor

        whole = x.tensor
        if (ranks := collectives.size_of(function.group)) > 1:
            if (link := self._link_for(function.group)) is None:
                return False
            link.all_gather(self.program, x.rows, x.tensor, whole := new(ranks * x.width))
        function.record(self.program, x.rows, whole, out.tensor, new)
        return True

    def _ready(self, value: CpuValue) -> Buffer:
        if isinstance(value, Buffer):
            return value
        if value.result is None:
            if value.x is None:
                raise RuntimeError("A block used a value after an operation had consumed it.")
            value.result = self._record_product(value.x, value.linear, None)
            value.x = None
        return value.result

    def _record_whole_product(self, x: Buffer, linear: WholeLinear, added: Tensor | None = None) -> Buffer:
        out = self._buffers.new(x.rows, linear.matrix.outputs)
        self.program.linear(x.rows, x.tensor, linear.matrix, out.tensor, residual=added)
        return out

    def _record_attend(self, heads: Tensor, core: CoreAttention) -> Buffer:
        batch = self._batch
        cache = cast(PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        rows = self.num_tokens
        select = None
        if self._outputs is not None and core.state is self._outputs.last_state:
            rows = self._outputs.rows
            select = self._outputs.tokens
        out = self._buffers.new(rows, core.num_heads * core.state.value_size)
        softmax = core.softmax(heads.device)
        self.program.attend(
            rows, heads, cache, layer, batch.metadata_for(core.state), softmax, out.tensor, select=select
        )
        return out

    def _record_heads(self, x: Buffer, linear: ColumnLinear, part: HeadRows) -> Buffer:
        """`active.head_linear`."""
        matrices = linear.matrix.heads(part)
        out = self._buffers.new(x.rows, part.heads * (matrices[0].outputs + part.passed))
        source, target = (each.tensor.unflatten(1, (part.heads, -1)) for each in (x, out))
        self.program.head_linear(x.rows, source, matrices, target)
        if linear in self._adapters:
            adapted = self._adapters[linear].by_head(part)
            groups = adapted.tokens if x.rows is self.num_tokens else adapted.outputs
            shrunk = self._low_rank_buffers.new(x.rows, part.heads * adapted.bank.width)
            ranks = shrunk.tensor.view(-1, adapted.bank.width)
            self.program.shrink(source.flatten(0, 1), adapted.bank, groups, ranks)
            self.program.expand(ranks, adapted.bank, groups, target.flatten(0, 1))
        return out

    def _record_routing(self, x: Buffer, layer: ExpertLayer) -> Routing:
        router = layer.router
        routing = Routing(router.settings, x.rows, self._max_tokens)
        logits = self._buffers.new(x.rows, router.matrix.outputs)
        self.program.linear(x.rows, x.tensor, router.matrix, logits.tensor, bias=router.bias)
        routing.route(self.program, logits.tensor)
        self._routings.append((layer, routing))
        return routing

    def _record_local_experts(self, x: Tensor, layer: ExpertLayer, work: SortedRows, out: Buffer) -> None:
        """This rank's partial sums of the sorted rows' outputs. A row of `out` holds several."""
        experts = layer.experts.local_experts
        first = [expert.linear_fc1.matrix for expert in experts]
        second = [expert.linear_fc2.matrix for expert in experts]
        width = x.shape[1]
        inner = second[0].inputs
        activated = self._buffers.new(out.rows, out.width // width * inner)
        sorted_activated = activated.tensor.view(-1, inner)
        biases = _stacked([expert.linear_fc1.bias for expert in experts])
        work.expand(self.program, x, first, biases, activation_of(experts[0]), sorted_activated)
        work.reduce(self.program, sorted_activated, second, experts[0].linear_fc2.leaves, out.tensor.view(-1, width))

    def _record_remote_experts(
        self, x: Buffer, layer: ExpertLayer, dispatch: Dispatch, biases: Tensor | None, out: Buffer
    ) -> None:
        """The outputs of our sorted rows, with their biases. All rows of all ranks may go to this rank's experts."""
        work = dispatch.received
        room = collectives.size_of(layer.ep_group) * out.width
        inputs, outputs = (self._buffers.new(work.rows, room) for _ in range(2))
        sorted_inputs, sorted_outputs = (each.tensor.view(-1, x.width) for each in (inputs, outputs))
        dispatch.send(self.program, x.tensor, sorted_inputs)
        self._record_local_experts(sorted_inputs, layer, work, outputs)
        self.record_all_reduce(work.rows, sorted_outputs, layer.expert_tp_group)
        dispatch.send_back(self.program, sorted_outputs, biases, out.tensor.view(-1, x.width))

    def _record_product(self, x: Buffer, linear: RowLinear, residual: Buffer | None, with_bias: bool = True) -> Buffer:
        """`residual + linear(x)`, written over the residual."""
        bias = linear.bias if with_bias else None
        rows = x.rows
        matrix = linear.matrix
        out = self._buffers.new(rows, matrix.outputs) if residual is None else residual.consume()
        added = None if residual is None else out.tensor
        if linear not in self._adapters and collectives.size_of(linear.tp_group) == 1:
            self.program.linear(rows, x.tensor, matrix, out.tensor, bias=bias, leaves=linear.leaves, residual=added)
            return out
        partial = self._buffers.new(rows, matrix.outputs)
        self.program.linear(rows, x.tensor, matrix, partial.tensor, leaves=linear.leaves)
        if linear not in self._adapters and (link := self._link_for(linear.tp_group)) is not None:
            link.all_reduce(self.program, rows, partial.tensor, out.tensor, bias, added)
            return out
        self.record_all_reduce(rows, partial.tensor, linear.tp_group)
        self._record_adapters(x, linear, partial)
        self.program.add(rows, partial.tensor, bias, added, out.tensor)
        return out

    def _record_adapters(self, x: Buffer, linear: ColumnLinear | RowLinear, out: Buffer) -> None:
        adapted = self._adapters.get(linear)
        if adapted is None:
            return
        groups = adapted.tokens if x.rows is self.num_tokens else adapted.outputs
        shrunk = self._low_rank_buffers.new(x.rows, adapted.bank.width)
        self.program.shrink(x.tensor, adapted.bank, groups, shrunk.tensor, adapted.leaves)
        self.record_all_reduce(x.rows, shrunk.tensor, adapted.group)
        self.program.expand(shrunk.tensor, adapted.bank, groups, out.tensor)

    def _same_rows(self, first: Buffer, second: Buffer) -> tuple[Buffer, Buffer]:
        if first.rows is second.rows:
            return first, second
        return self._output_rows(first), self._output_rows(second)

    def _output_rows(self, x: Buffer) -> Buffer:
        assert self._outputs is not None
        if x.rows is self._outputs.rows:
            return x
        out = self._buffers.new(self._outputs.rows, x.width)
        self.program.gather(out.rows, x.tensor, self._outputs.tokens, out.tensor)
        return out


def _stacked(biases: list[Tensor | None]) -> Tensor | None:
    present = [bias.float() for bias in biases if bias is not None]
    return torch.stack(present) if present else None
