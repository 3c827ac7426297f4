"""Tiny random models of each Hugging Face family, built and run by transformers."""

from pathlib import Path

import torch
from support.families import ROWS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
END_TOKEN = 0
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEXT = (
    "Once upon a time there was a little model that wanted to tell the user why the sky is blue. "
    "The assistant said that the light of the sun is scattered in the air, and then the story ended."
)
FAMILIES = {name: row.config for name, row in ROWS.items()}


def tiny_tokenizer():
    """A byte-level BPE of VOCAB_SIZE tokens, which can spell any text."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|end|>",
        unk_token="<|end|>",
        pad_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )


def save_tiny(family, folder, *, seed=0, dtype=torch.float32, **config) -> Path:
    """Write a model and its tokenizer. Norms and biases are random too, so that none can go unread."""
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": END_TOKEN}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        settings = FAMILIES[family] | tokens | config
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(ROWS[family].model_type or family, **settings))
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.15)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def reference_greedy(folder, prompt, count):
    """Transformers' float32 greedy tokens after `prompt`, and their log-probabilities, without a KV cache."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, log_probs = list(prompt), []
    for _ in range(count):
        best = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        log_probs.append(best.values.item())
    return tokens[len(prompt) :], log_probs
