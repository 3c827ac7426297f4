"""A random model in the shape of Qwen3-VL-2B, and transformers' inputs for it, without its torchvision processor."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks import models

RANDOM_QWEN3_VL = "random-qwen3-vl-2b"
_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def find(model: str, cache: Path) -> str:
    if model != RANDOM_QWEN3_VL:
        return model
    if not (folder := cache / "models" / model).exists():
        with models.building(folder) as partial:
            _write(partial)
    return str(folder)


def _write(folder: Path) -> None:
    """2.1 billion bfloat16 parameters. It borrows SmolLM2's tokenizer, which has a third of its tokens."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(models.download(models.DEFAULT))
    tokenizer.add_tokens(list(_MARKERS.values()), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    text = {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 32768}
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"eos_token_id": tokenizer.eos_token_id},
        vision_config=tower | {"deepstack_visual_indexes": [5, 11, 17]},
        tie_word_embeddings=True,
        **{name: tokenizer.convert_tokens_to_ids(marker) for name, marker in _MARKERS.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    pixels: dict[str, Any] = {"min_pixels": 2**16, "max_pixels": 2**24, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    transformers.Qwen2VLImageProcessorPil(patch_size=16, **pixels).save_pretrained(folder)


class QwenProcessor:
    """What transformers' processor does for prompts with one image each."""

    def __init__(self, model: str) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._images = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
        self.batch_decode = self._tokenizer.batch_decode

    def apply_chat_template(self, chats: list[Any], **settings: Any) -> list[str]:
        return self._tokenizer.apply_chat_template(chats, tokenize=False, **settings)

    def __call__(
        self, text: list[str], images: list[list[Image.Image]], padding: bool, return_tensors: str, **options: Any
    ) -> Any:
        pixels = self._images([image for (image,) in images], return_tensors=return_tensors, **options)
        marker = _MARKERS["image_token_id"]
        counts = (pixels.image_grid_thw.prod(1) // self._images.merge_size**2).tolist()
        expanded = [each.replace(marker, marker * count) for each, count in zip(text, counts, strict=True)]
        inputs = self._tokenizer(expanded, padding=padding, return_tensors=return_tensors)
        inputs.update(
            pixels, mm_token_type_ids=(inputs.input_ids == self._tokenizer.convert_tokens_to_ids(marker)).int()
        )
        return inputs
