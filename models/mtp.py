"""Multi-token prediction (MTP) layers, with the names and sharding of Megatron's MultiTokenPredictionBlock."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.base.options import Layout
from megaroll.models import compat
from megaroll.models.config import transformer_config
from megaroll.models.layers.linear import ColumnLinear, Embedding
from megaroll.models.layers.norm import Norm
from megaroll.models.parallel import collectives, mappings
from megaroll.ops.head import MAX_ENTRIES
from megaroll.ops.program import Program, Rows


class MtpLayer(compat.MegatronModule):
    """From a token's final hidden state and the next token's embedding, it predicts the token after that.

    `body` is a language model of that one decoder layer, so a stage runs it as it does a pipeline's last.
    """

    body: Any

    def __init__(self, model: Any, new_model: Callable[..., Any]) -> None:
        architecture = model.architecture.of_mtp_layer()
        groups = copy.copy(model.pg_collection)
        groups.pp = groups.cp  # this rank alone
        layout = Layout(tensor_parallel=collectives.size_of(groups.tp), expert_parallel=collectives.size_of(groups.ep))
        config = transformer_config(architecture, layout, model.config.params_dtype)
        super().__init__(config)
        body = new_model(architecture, config, groups, model.ranks, model.device)
        del body.embedding
        body.pre_process = False
        body.output_layer = model.output_layer
        self.__dict__["body"] = body  # no submodule: its tensors are listed under Megatron's names
        size = config.hidden_size
        with compat.quietly(), torch.device("meta"):
            self.enorm = Norm(config, size, config.layernorm_epsilon)
            self.hnorm = Norm(config, size, config.layernorm_epsilon)
            self.eh_proj = ColumnLinear(
                2 * size, size, config=config, init_method=config.init_method, bias=False, tp_group=groups.tp
            )
        self.transformer_layer = body.decoder.layers[0]
        self.final_layernorm = body.final_norm
        self.tp_group = groups.tp

    def project(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """The input of `body`."""
        shard = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], dim=1))[0]
        return mappings.gather_from_region(shard, self.tp_group, -1)


class RecordedProjection:
    """`MtpLayer.project` from token ids, for a few rows on a CPU without TP. It holds the weights of its time.

    After a step has emptied the processor's caches, calling the modules takes longer than the whole layer does.
    """

    def __init__(self, layer: MtpLayer, table: Any) -> None:
        size = layer.config.hidden_size
        tokens = torch.zeros(MAX_ENTRIES, dtype=torch.int32, device="cpu")
        embeddings, self._hidden, normed, self._out = torch.zeros(
            4, MAX_ENTRIES, size, dtype=torch.float32, device="cpu"
        )
        both = normed.new_zeros(MAX_ENTRIES, 2 * size)
        self._tokens = tokens.numpy()
        rows = self._rows = Rows()
        program = self._program = Program()
        program.embed(rows, table.matrix, tokens, 0, embeddings)
        for x, norm, half in zip((embeddings, self._hidden), (layer.enorm, layer.hnorm), both.chunk(2, 1), strict=True):
            program.normalize(rows, x, norm.settings, normed)
            program.copy(rows, normed[:, None], half[:, None])
        program.linear(rows, both, layer.eh_proj.matrix, self._out)

    def __call__(self, tokens: np.ndarray, hidden: Tensor) -> Tensor:
        """Valid until the next call."""
        count = self._rows.value = len(tokens)
        self._tokens[:count] = tokens
        self._hidden[:count] = hidden
        self._program.run()
        return self._out[:count]


class MtpBlock(torch.nn.Module):
    """On the last pipeline stage. No forward pass of the model runs it: it only drafts."""

    def __init__(self, model: Any, new_model: Callable[..., Any]) -> None:
        super().__init__()
        self.layers: Any = torch.nn.ModuleList(MtpLayer(model, new_model) for _ in range(model.architecture.mtp_layers))
        self.word_embeddings: Embedding | None = None

    def add_embeddings(self, model: Any) -> None:
        """Before an engine's weights load: a copy of the first stage's table, if this stage has none."""
        if not (model.pre_process or model.architecture.tied_embeddings):
            config = model.config
            with compat.quietly(), torch.device("meta"):
                self.word_embeddings = Embedding(
                    model.vocab_size,
                    config.hidden_size,
                    config=config,
                    init_method=config.init_method,
                    tp_group=model.pg_collection.tp,
                )

    def table(self, model: Any) -> Any:
        """The module whose `matrix` is this rank's shard of the embeddings, if it has one."""
        if model.pre_process:
            return model.embedding.word_embeddings
        return model.output_layer if model.architecture.tied_embeddings else self.word_embeddings

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state: dict[str, Any] = {}
        for index, layer in enumerate(self.layers):
            state |= layer.sharded_state_dict(f"{prefix}layers.{index}.", sharded_offsets, metadata)
        return state
