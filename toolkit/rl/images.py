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
from megaroll.engines.frontend import intake
from megaroll.engines.step import multimodal
from megaroll.models.language_model import LanguageModel
from megaroll.models.vision.model import VisionLanguageModel
from megaroll.rl.microbatches import PrefixTree


def with_images(
    trainer: Any, inference_model: LanguageModel, prompts: Any, continuations: Any, images: Any, vocab_size: int
) -> tuple[list[tuple[Any, Any]], list[list[MultimodalPlaceholder]]]:
    """Each prompt and its continuation, with a token of the vocabulary at each image embedding, and their tiles."""
    if not isinstance(inference_model, VisionLanguageModel):
        if images is not None and not (isinstance(images, list) and all(each == [] for each in images)):
            raise InvalidInputError("This is a text model, which reads no images; leave them out.")
        return (pairs := intake.pairs(prompts, continuations)), [[] for _ in pairs]
    reader: Any = tile_reader(trainer, inference_model)
    marks = {*reader.aliases, *inference_model.placeholder_tokens}
    stand_in = reader.token if 0 <= reader.token < vocab_size else 0
    pairs = []
    placeholders = []
    for given, continuation in intake.pairs(list(multimodal_prompts(prompts, images)), continuations):
        parts = given.prompt, continuation
        if not all(isinstance(part, list | tuple | range) and not prompt_forms.is_chat(part) for part in parts):
            raise InvalidInputError("log_probs takes token ids, not text; pass those of the rollouts.")
        if not any(isinstance(token, int) and token in marks for token in continuation):
            tokens, tiles = reader.expand(list(given.prompt), given.images)
            prompt = tokens
        else:  # an environment's images
            tokens, tiles = reader.expand([*given.prompt, *continuation], given.images)
            if len(tokens) != sum(map(len, parts)) or tokens[-1] in marks:
                raise InvalidInputError(
                    "A continuation with images must have a placeholder for each embedding, and a token after the "
                    "last; pass the tokens of the rollouts."
                )
            prompt, continuation = tokens[: len(given.prompt)], tokens[len(given.prompt) :]
        placeholders.append(reader.placeholders(tokens, tiles))
        prompt, continuation = (
            [stand_in if each == reader.token else each for each in part] for part in (prompt, continuation)
        )
        pairs.append((prompt, continuation))
    return pairs, placeholders


def embed_with_images(
    model: LanguageModel, hidden: Tensor, placeholders: list[tuple[int, MultimodalPlaceholder]], recompute: bool
) -> Tensor:
    """`hidden` with each placeholder's embeddings from its row on. Equal tiles pass through the tower once."""
    if not placeholders:
        return hidden
    distinct = {placeholder.key: placeholder for _, placeholder in placeholders}
    assert isinstance(model, VisionLanguageModel)
    sources = [placeholder.load() for placeholder in distinct.values()]
    encoded = dict(zip(distinct, model.encode(sources, recompute), strict=True))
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
