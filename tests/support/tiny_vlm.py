"""Tiny random vision-language models, built and run by transformers."""

import numpy as np
import torch
import transformers
from PIL import Image
from support import tiny_hf

MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE_TOKEN = tiny_hf.VOCAB_SIZE
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TEXT = tiny_hf.FAMILIES["llama"] | {"model_type": "llama", "vocab_size": IMAGE_TOKEN + len(MARKERS)}
_TEXT |= {"bos_token_id": None, "eos_token_id": tiny_hf.END_TOKEN, "max_position_embeddings": 1024}
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_hidden_layers": 2, "patch_size": 4}


def picture(seed, width=40, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def tokenizer():
    made = tiny_hf.tiny_tokenizer()
    made.add_tokens(MARKERS, special_tokens=True)
    made.chat_template = CHAT_TEMPLATE
    return made


def _idefics():
    config = transformers.Idefics3Config(
        text_config=_TEXT, vision_config=_TOWER | {"image_size": 16}, image_token_id=IMAGE_TOKEN, pad_token_id=0
    )
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return config, transformers.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=CHAT_TEMPLATE)


def _llava(kind):
    # CLIP as in LLaVA 1.5. SigLIP with pixels that no patch covers, like the 384 of its patches of 14.
    is_clip, size = kind == "clip", 16 if kind == "clip" else 18
    features = {"vision_feature_select_strategy": "default" if is_clip else "full"}
    config = transformers.LlavaConfig(
        text_config=_TEXT | ({} if is_clip else {"model_type": "qwen2", "tie_word_embeddings": True}),
        vision_config=_TOWER | {"model_type": f"{kind}_vision_model", "image_size": size, "num_hidden_layers": 3},
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-2 if is_clip else -1,
        **features,
    )
    if is_clip:
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size=size)
    else:
        images = transformers.SiglipImageProcessorPil(size={"height": size, "width": size})
    features |= {"patch_size": 4, "num_additional_image_tokens": int(is_clip), "chat_template": CHAT_TEMPLATE}
    return config, transformers.LlavaProcessor(images, tokenizer(), **features)


def save_tiny_vlm(kind, folder, seed=0):
    """`kind` is idefics3, or the tower of a LLaVA: clip or siglip."""
    config, processor = _idefics() if kind == "idefics3" else _llava(kind)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


class Reference:
    """transformers' own processor and model, in float32."""

    def __init__(self, source):
        self.processor = transformers.AutoProcessor.from_pretrained(source)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)

    def inputs(self, text, images, **options):
        prompt = self.processor.apply_chat_template(chat(text, *images), add_generation_prompt=True)
        return self.processor(text=prompt, images=images or None, return_tensors="pt", **options)

    def greedy(self, text, images, count, **options):
        """The prompt's tokens, and the tokens and log-probabilities that follow."""
        inputs = self.inputs(text, images, **options)
        settings = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        placeholder = [self.model.config.image_token_id]
        out = self.model.generate(**inputs, max_new_tokens=count, suppress_tokens=placeholder, **settings)
        tokens = out.sequences[0, inputs.input_ids.shape[1] :].tolist()
        log_probs = [logits[0].log_softmax(-1)[token].item() for logits, token in zip(out.logits, tokens, strict=True)]
        return inputs.input_ids[0].tolist(), tokens, log_probs
