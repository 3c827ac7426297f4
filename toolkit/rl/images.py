"""Images in the trainer's forward pass."""

from typing import Any

import torch
from torch import Tensor

from megaroll.assembly import tile_reader
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.image_prompts import illustrated
from megaroll.controllers.request import Insert
from megaroll.models.language_model import LanguageModel
from megaroll.models.vision import VisionLanguageModel


def with_images(trainer: Any, twin: LanguageModel, prompts: Any, images: Any) -> tuple[list[Any], list[list[Insert]]]:
    """The prompts with token 0 at each image embedding, and the tiles of each."""
    if not isinstance(twin, VisionLanguageModel):
        if images is not None:
            raise InvalidInputError("This is a text model, which reads no images; leave them out.")
        return (each := prompt_forms.as_list(prompts)), [[] for _ in each]
    reader, expanded, inserts = tile_reader(trainer, twin), [], []
    for given in illustrated(prompts, images):
        if not isinstance(given.prompt, list | tuple) or prompt_forms.is_chat(given.prompt):
            raise InvalidInputError("log_probs takes token ids, not text; pass those of the rollouts.")
        tokens, tiles = reader.expand(list(given.prompt), given.images)
        inserts.append(reader.inserts(tokens, tiles))
        expanded.append([0 if token == reader.token else token for token in tokens])
    return expanded, inserts


def embed_with_images(model: LanguageModel, hidden: Tensor, inserts: list[tuple[int, Insert]]) -> Tensor:
    """`hidden` with each insert's embeddings from its row on. Equal tiles pass through the tower once."""
    if not inserts:
        return hidden
    distinct = {insert.key: insert for _, insert in inserts}
    encoded = dict(zip(distinct, model.encode([insert.load() for insert in distinct.values()]), strict=True))
    rows = torch.cat([torch.arange(row, row + insert.length, device=hidden.device) for row, insert in inserts])
    return hidden.index_copy(0, rows, torch.cat([encoded[insert.key] for _, insert in inserts]))
