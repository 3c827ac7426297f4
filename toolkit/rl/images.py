"""Images in the trainer's forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.assembly import tile_reader
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.image_prompts import multimodal_prompts
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.engines.step import multimodal
from megaroll.models.language_model import LanguageModel
from megaroll.models.vision.model import VisionLanguageModel
from megaroll.rl.microbatches import PrefixTree


def with_images(
    trainer: Any, inference_model: LanguageModel, prompts: Any, images: Any
) -> tuple[list[Any], list[list[MultimodalPlaceholder]]]:
    """The prompts with token 0 at each image embedding, and the tiles of each."""
    if not isinstance(inference_model, VisionLanguageModel):
        if images is not None:
            raise InvalidInputError("This is a text model, which reads no images; leave them out.")
        return (each := prompt_forms.as_list(prompts)), [[] for _ in each]
    reader = tile_reader(trainer, inference_model)
    expanded = []
    placeholders = []
    for given in multimodal_prompts(prompts, images):
        if not isinstance(given.prompt, list | tuple) or prompt_forms.is_chat(given.prompt):
            raise InvalidInputError("log_probs takes token ids, not text; pass those of the rollouts.")
        tokens, tiles = reader.expand(list(given.prompt), given.images)
        placeholders.append(reader.placeholders(tokens, tiles))
        expanded.append([0 if token == reader.token else token for token in tokens])
    return expanded, placeholders


def embed_with_images(
    model: LanguageModel, hidden: Tensor, placeholders: list[tuple[int, MultimodalPlaceholder]]
) -> Tensor:
    """`hidden` with each placeholder's embeddings from its row on. Equal tiles pass through the tower once."""
    if not placeholders:
        return hidden
    distinct = {placeholder.key: placeholder for _, placeholder in placeholders}
    encoded = dict(zip(distinct, model.encode([placeholder.load() for placeholder in distinct.values()]), strict=True))
    rows = torch.cat(
        [torch.arange(row, row + placeholder.length, device=hidden.device) for row, placeholder in placeholders]
    )
    embeddings = torch.cat([encoded[placeholder.key] for _, placeholder in placeholders])
    return multimodal.widened(hidden, embeddings.shape[1]).index_copy(0, rows, embeddings)


def rope_positions(model: LanguageModel, tree: PrefixTree) -> np.ndarray:
    """As `RotaryEmbedding.gather` takes them."""
    if not tree.grids:
        return np.array(tree.position_ids)
    return multimodal.mrope_positions(tree.position_ids, tree.grids)[:, model.mrope_axes]
