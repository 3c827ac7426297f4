"""Which stage serves a model."""

from megaroll.models.language_model import LanguageModel
from megaroll.models.stages.cpu import CpuStage
from megaroll.models.stages.stage import Stage, StageOptions
from megaroll.ops.backends import uses_triton


def new_stage(model: LanguageModel, options: StageOptions) -> Stage:
    if not has_fast_path(model):
        return Stage(model, options)
    if not uses_triton(model.device):
        return CpuStage(model, options)
    from megaroll.models.stages.cuda import CudaStage  # imports Triton

    return CudaStage(model, options)


def has_fast_path(model: LanguageModel) -> bool:
    """A trainer's layout may give a rank no layers, or virtual stages that pass the hidden states round the ranks."""
    return len(model.decoder.layers) > 0 and not model.virtual_stage_starts
