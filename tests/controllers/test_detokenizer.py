"""Text made token by token equals the tokenizer's own, whatever cuts through a character or a stop string."""

import random

import pytest
from support.tiny_hf import TEXT, tiny_tokenizer
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megaroll.controllers.detokenizer import Detokenizer
from megaroll.controllers.tokenizer import Tokenizer

WORDS = [*TEXT.split()[:12], "é", "日本", "🙂", ".", "\n"]


def llama_style():
    """It marks spaces in the tokens, drops the first one, and falls back on bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *sorted(set(TEXT) - {" "})]
    core = Core(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [tiny_tokenizer, llama_style])
def test_random_text_and_stop_strings(make):
    tokenizer, rng = make(), random.Random(0)
    for _ in range(200):
        prompt = rng.choice(WORDS[:-1])
        text = "".join(rng.choice([" ", " ", ""]) + word for word in ["", *rng.choices(WORDS, k=8)])
        text = " a" + text
        context, at = tokenizer.encode(prompt), rng.randrange(len(text))
        tokens = tokenizer.encode(prompt + text)[len(context) :]
        stop = rng.choice([[], [text[at : at + rng.randint(1, 6)]], [text[at:] + "!"]])
        expected = text.partition(stop[0])[0] if stop else text
        detokenizer, count = Detokenizer(Tokenizer(tokenizer), context, True, stop), 0
        while count < len(tokens):
            count += rng.randint(1, 3)
            if detokenizer.update(tokens[:count]):
                break
            assert expected.startswith(detokenizer.settled_text)
        assert detokenizer.text == expected
