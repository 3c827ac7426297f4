"""A HybridModel whose mixers and MLPs alternate is a GPTModel with half as many layers."""

from dataclasses import replace

from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.megatron.names import LAYER
from megaroll.models.architecture import LayerBlocks


def paired(checkpoint: Checkpoint) -> Checkpoint:
    """As that GPTModel, which is how transformers has every family but Nemotron. Others stay as they are."""
    model = checkpoint.architecture
    mixers, mlps = model.blocks[::2], model.blocks[1::2]
    blocks = tuple(LayerBlocks(first.mixer, second.mlp) for first, second in zip(mixers, mlps, strict=False))
    if not model.is_hybrid or model.num_layers % 2 or model.mamba or not all(map(all, blocks)):
        return checkpoint

    def of_mixers(layers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(layer // 2 for layer in layers if layer % 2 == 0)

    rope, experts = model.rope, model.experts
    model = replace(
        model,
        num_layers=len(blocks),
        blocks=blocks if model.delta_net else (),
        window=model.window if of_mixers(model.window_layers) else None,
        window_layers=of_mixers(model.window_layers),
        rope=rope and replace(rope, skipped_layers=of_mixers(rope.skipped_layers)),
        experts=experts and replace(experts, layers=tuple(layer // 2 for layer in experts.layers)),
    )
    tensors = {
        LAYER.sub(lambda found: str(int(found[0]) // 2), name): each for name, each in checkpoint.tensors.items()
    }
    return replace(checkpoint, architecture=model, tensors=tensors)
