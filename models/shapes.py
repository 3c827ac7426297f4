"""The stored tensors of an architecture, and how they are sharded. The blocks say it for the layers."""

from megaroll.base.errors import LayoutError
from megaroll.base.options import Layout
from megaroll.models.architecture import Architecture, NativeVision, Projector, Speech, Vision
from megaroll.models.config import first_stage_size
from megaroll.models.layers.block import Shapes, linear_shapes, norm_shapes, under
from megaroll.models.layers.decoder_layer import layer_shapes
from megaroll.models.layers.registry import BLOCKS, blocks_in

__all__ = ["Shapes", "check_deepstack", "check_layout", "tensor_shapes", "tp_axis", "vision_shapes"]

# As `Block.tp_axes`, outside the layers. `encoder` is an affine projector; another has the names of an MLP.
_TP_AXES = {
    "word_embeddings.weight": 0,
    "codebook_embeddings.weight": 0,
    "output_layer.weight": 0,
    "eh_proj.weight": 0,
    "encoder.weight": 0,
    "encoder.bias": 0,
}


def tensor_shapes(architecture: Architecture) -> Shapes:
    """Every stored tensor, unsharded, under the names of Megatron's local spec.

    Layers and experts carry their global numbers. A tied model has no `output_layer.weight`.
    """
    hidden_size = architecture.hidden_size
    table = (architecture.padded_vocab_size, hidden_size)
    shapes: Shapes = {"embedding.word_embeddings.weight": table}
    if architecture.learned_positions:
        shapes["embedding.position_embeddings.weight"] = (architecture.max_positions, hidden_size)
    shapes |= _layers(architecture)
    shapes |= under("decoder.final_layernorm", norm_shapes(architecture.normalization, hidden_size))
    if not architecture.tied_embeddings:
        shapes["output_layer.weight"] = table
    for depth in range(architecture.mtp_layers):
        shapes |= under(f"mtp.layers.{depth}", _mtp_layer(architecture.of_mtp_layer()))
    if architecture.vision is not None:
        shapes |= vision_shapes(architecture.vision, hidden_size)
    if architecture.speech is not None:
        shapes |= _speech(architecture.speech, hidden_size)
    return shapes


def vision_shapes(vision: Vision | NativeVision, outputs: int) -> Shapes:
    """Under the names of Megatron's LLaVAModel or Bridge's Qwen3VLModel, for a language model of width `outputs`."""
    if isinstance(vision, NativeVision):
        return under("vision_model", _native_tower(vision, outputs))
    hidden_size = vision.tower.hidden_size
    norm = norm_shapes(vision.tower.normalization, hidden_size)
    shapes: Shapes = {"conv1.weight": (hidden_size, 3, vision.patch_size, vision.patch_size)}
    shapes |= under("ln_pre", norm) if vision.kind == "clip" else {"conv1.bias": (hidden_size,)}
    shapes["position_embeddings.weight"] = (vision.num_positions, hidden_size)
    if vision.class_tokens:
        shapes["class_token"] = (1, vision.class_tokens, hidden_size)
    shapes |= _layers(vision.tower)
    if vision.final_norm:
        shapes |= under("ln_post", norm)
    projector = _projector(vision.projector, vision.feature_size, outputs)
    return under("vision_model", shapes) | under("vision_projection.encoder", projector)


def tp_axis(name: str) -> int | None:
    """The axis along which tensor parallelism shards the tensor `name`; None if every rank has it whole."""
    keys = [".".join(name.split(".")[-count:]) for count in (3, 2)]
    tables = _TP_AXES, *(block.tp_axes for block in BLOCKS.values())
    return next((axes[key] for key in keys for axes in tables if key in axes), None)


def check_layout(architecture: Architecture, layout: Layout) -> None:
    """Raise LayoutError unless `layout` divides the model. Pipeline stages may be uneven."""
    tp = layout.tensor_parallel
    ep = layout.expert_parallel
    sizes = _sharded_sizes(architecture, tp)
    if (vision := architecture.vision) is not None:
        if isinstance(vision, Vision):
            sizes["projector channels"] = vision.projector.ffn_hidden_size or architecture.hidden_size
        _check_tp(_sharded_sizes(vision.tower, tp), tp, "vision tower")
    if architecture.speech is not None:
        _check_tp(_sharded_sizes(architecture.speech.fast, tp), tp, "fast transformer")
    _check_tp(sizes, tp, "model")
    if layout.pipeline_parallel > architecture.num_layers:
        raise LayoutError(
            f"PP {layout.pipeline_parallel} is more than the model's {architecture.num_layers} layers; lower it."
        )
    if isinstance(vision, NativeVision):
        check_deepstack(vision, first_stage_size(architecture.num_layers, layout.pipeline_parallel))
    experts = architecture.experts
    if experts is None and ep > 1:
        raise LayoutError(f"EP {ep} needs a mixture of experts, but this model is dense; use EP 1.")
    if experts is not None and experts.num_experts % ep:
        raise LayoutError(f"EP {ep} does not divide the model's {experts.num_experts} experts; choose one that does.")


def check_deepstack(vision: NativeVision, num_first_layers: int) -> None:
    """As in Megatron-Bridge, the features do not travel between stages."""
    if (needed := len(vision.deepstack_layers)) > num_first_layers:
        raise LayoutError(
            f"The first pipeline stage has {num_first_layers} layers, but deepstack features enter the first "
            f"{needed}; use fewer stages."
        )


def _sharded_sizes(architecture: Architecture, tp: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for block in blocks_in(architecture):
        sizes |= block.sharded_sizes(architecture, tp)
    return sizes


def _check_tp(sizes: dict[str, int], tp: int, owner: str) -> None:
    for what, size in sizes.items():
        if size % tp:
            raise LayoutError(f"TP {tp} does not divide the {owner}'s {size} {what}; choose one that does.")


def _layers(architecture: Architecture) -> Shapes:
    shapes: Shapes = {}
    for layer in range(architecture.num_layers):
        shapes |= under(f"decoder.layers.{layer}", layer_shapes(architecture, architecture.blocks_of(layer)))
    return shapes


def _native_tower(vision: NativeVision, outputs: int) -> Shapes:
    hidden_size = vision.tower.hidden_size
    size = vision.feature_size

    def merger(norm_size: int) -> Shapes:
        shapes = under("patch_norm", norm_shapes(vision.tower.normalization, norm_size))
        shapes |= under("linear_fc1", linear_shapes(size, size, True))
        return shapes | under("linear_fc2", linear_shapes(outputs, size, True))

    side = vision.patch_size
    shapes: Shapes = {"patch_embed.proj.weight": (hidden_size, 3, vision.temporal_patch_size, side, side)}
    if vision.patch_bias:
        shapes["patch_embed.proj.bias"] = (hidden_size,)
    if vision.num_position_embeddings:
        shapes["pos_embed.weight"] = (vision.num_position_embeddings, hidden_size)
    shapes |= _layers(vision.tower)
    for index in range(len(vision.deepstack_layers)):
        shapes |= under(f"decoder.deepstack_merger_list.{index}", merger(size))
    return shapes | under("merger", merger(hidden_size))


def _mtp_layer(single: Architecture) -> Shapes:
    norm = norm_shapes(single.normalization, single.hidden_size)
    shapes = under("enorm", norm) | under("hnorm", norm)
    shapes["eh_proj.weight"] = (single.hidden_size, 2 * single.hidden_size)
    return (
        shapes | under("transformer_layer", layer_shapes(single, single.blocks_of(0))) | under("final_layernorm", norm)
    )


def _speech(speech: Speech, hidden_size: int) -> Shapes:
    shapes: Shapes = {"codebook_embeddings.weight": (speech.num_codebooks * speech.codebook_size, hidden_size)}
    return shapes | under("audio_decoder", tensor_shapes(speech.fast))


def _projector(projector: Projector, inputs: int, outputs: int) -> Shapes:
    width = projector.ffn_hidden_size
    bias = projector.add_bias_linear
    first = linear_shapes(outputs if width is None else width * (2 if projector.gated_linear_unit else 1), inputs, bias)
    if projector.normalization is not None:
        first |= under("layer_norm", norm_shapes(projector.normalization, inputs))
    if width is None:
        return first
    return under("linear_fc1", first) | under("linear_fc2", linear_shapes(outputs, width, bias))
