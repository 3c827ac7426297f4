"""Tiny random Qwen-VL models, built and run by transformers.

Its whole processors need torchvision, so the reference writes the placeholders itself, around its image processor.
"""

import io
import json
from fractions import Fraction

import numpy as np
import torch
import transformers
from support import tiny_hf

MARKERS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE_TOKEN, VIDEO_TOKEN, START_TOKEN, END_TOKEN = range(tiny_hf.VOCAB_SIZE, tiny_hf.VOCAB_SIZE + 4)
TOKENS = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": VIDEO_TOKEN,
    "vision_start_token_id": START_TOKEN,
    "vision_end_token_id": END_TOKEN,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PIXELS = {"patch_size": 4, "size": {"shortest_edge": 2 * 64, "longest_edge": 60 * 64}}  # a token has 64
PIXELS |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25], "temporal_patch_size": 2, "merge_size": 2}
_TEXT = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": END_TOKEN + 1,
    "bos_token_id": None,
    "eos_token_id": tiny_hf.END_TOKEN,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": 64,
}
_QWEN3_TOWER = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_HYBRID = {
    "head_dim": 32,
    "rope_parameters": _TEXT["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# What each model type adds to the language model's config, and to the tower's.
MODELS = {
    "qwen2_5_vl": ({}, {"window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}),
    "qwen3_vl": ({"head_dim": 16}, _QWEN3_TOWER),
    "qwen3_vl_moe": ({"head_dim": 16} | _EXPERTS, _QWEN3_TOWER),
    "qwen3_5": (_HYBRID, {"num_position_embeddings": 25}),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, {"num_position_embeddings": 25}),
}


def tokenizer():
    made = tiny_hf.tiny_tokenizer()
    made.add_tokens(MARKERS, special_tokens=True)
    made.chat_template = CHAT_TEMPLATE
    return made


def config_of(model_type):
    text, tower = json.loads(json.dumps([_TEXT | MODELS[model_type][0], _TOWER | MODELS[model_type][1]]))
    tied = model_type == "qwen3_vl"
    return transformers.AutoConfig.for_model(
        model_type,
        text_config=text | {"tie_word_embeddings": tied},
        vision_config=tower,
        tie_word_embeddings=tied,
        **TOKENS,
    )


def save_tiny_qwen_vl(model_type, folder, seed=0):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config_of(model_type))
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.15)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(**json.loads(json.dumps(PIXELS))).save_pretrained(folder)
    return folder


def video_file(count, rate=10, width=48, height=32, container="mp4", codec="mpeg4"):
    """A square that moves over a ramp."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=Fraction(rate))
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        stream.width, stream.height = width, height
        for index in range(count):
            pixels = np.zeros((height, width, 3), np.uint8) + np.arange(width, dtype=np.uint8)[:, None] * 3
            pixels[4:20, index % width : index % width + 8] = 250, 40, index * 5 % 256
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return file.getvalue()


def lossless_file(frames, rate):
    """A Matroska file that any FFmpeg decodes to these very pixels."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        stream = output.add_stream("ffv1", rate=Fraction(rate))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr0"
        for pixels in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return file.getvalue()


class Reference:
    """transformers' own image processor and model, in float32."""

    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.images = transformers.Qwen2VLImageProcessorPil.from_pretrained(source)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)

    def inputs(self, messages, **options):
        """The tokens of a chat with images, and the model's other inputs."""
        images = [part["image"] for message in messages for part in message["content"] if "image" in part]
        pixels = dict(self.images(images, return_tensors="pt", **options)) if images else {}
        counts = iter(pixels["image_grid_thw"].prod(1) // 4 if images else ())
        tokens = self.tokenizer.encode(
            self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
        return [each for token in tokens for each in [token] * (next(counts) if token == IMAGE_TOKEN else 1)], pixels

    def log_probs(self, prompt, continuation, pixels):
        """Of the continuation's tokens, in one pass. Differentiable."""
        ids = torch.tensor([prompt + continuation])
        kinds = (ids == IMAGE_TOKEN).int() + 2 * (ids == VIDEO_TOKEN).int()
        logits = self.model(ids, mm_token_type_ids=kinds, use_cache=False, **pixels).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
