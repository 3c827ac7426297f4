"""An attached engine's hold on its trainer's weights."""

from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.training import live_matrices
from megaroll.ops.backends import uses_triton
from megaroll.ops.checksums import checksums


class TrainerWeights:
    def __init__(self, trainer: LiveModel, inference_model: LanguageModel) -> None:
        self.trainer, self._inference_model, self._shards = (
            trainer,
            inference_model,
            list(weights.shards(inference_model)),
        )
        self._places: list[object] = []
        self.checksums: list[int] = []
        self.moved = False  # set when any weight is found at a new address

    def look(self) -> None:
        """Bring the twin's matrices and `checksums` up to date."""
        self.trainer.bind(self._inference_model, self._shards)
        self.checksums = checksums([shard.tensor for shard in self._shards])
        places: list[object] = [(shard.tensor.data_ptr(), shard.tensor.dtype) for shard in self._shards]
        self.moved |= places != self._places
        self._places, packs = places, not uses_triton(self._inference_model.device)
        # Also when they are the ones that we saw last: the trainer may have packed others in between.
        for shard, checksum in zip(self._shards, self.checksums, strict=True):
            if shard.is_matrix:
                matrix = live_matrices.matrix_of(shard.tensor, shard.module.gated, checksum)
                self.moved |= packs and matrix is not shard.module.matrix
                shard.module.matrix = matrix
        weights.tie(self._inference_model)
