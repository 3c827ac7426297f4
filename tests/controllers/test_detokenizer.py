"""Text made token by token equals the tokenizer's own, whatever cuts through a character or a stop string."""

import random
from unittest import mock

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


def stream(tokenizer, tokens, stop=()):
    """The settled text after each token up to a stop, and then the final text."""
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("a"), True, stop)
    texts = []
    for count in range(1, len(tokens) + 1):
        if detokenizer.update(tokens[:count]):
            break
        texts.append(detokenizer.settled_text)
    detokenizer.finish(tokens[:count])
    assert all(detokenizer.text.startswith(text) for text in texts)
    return [*texts, detokenizer.text]


def test_random_bytes_and_special_tokens_give_the_tokenizers_text():
    tokenizer = Tokenizer(tiny_tokenizer())
    rng = random.Random(0)
    pool = [1, *tokenizer.encode("é日🙂\ufffd" * 4 + " a")]
    for _ in range(200):
        tokens = rng.choices(pool, k=40) + [1] * 20 + rng.choices(pool, k=5)
        assert stream(tokenizer, tokens)[-1] == tokenizer.decode(tokens, True)


@pytest.mark.parametrize("make", [tiny_tokenizer, llama_style])
@pytest.mark.parametrize("repeated", ["stray bytes", "characters after a stray byte", "spaces"])
def test_a_long_run_streams_as_it_comes_at_a_constant_cost(make, repeated):
    tokenizer = Tokenizer(make())
    character = tokenizer.encode("日")[-3:]
    tokens = {
        "stray bytes": character[-1:] * 300,
        "characters after a stray byte": character[-1:] + character * 100,
        "spaces": tokenizer.encode(" ") * 300,
    }[repeated]
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        texts = stream(tokenizer, tokens)
    assert max(len(call.args[0]) for call in decode.call_args_list) < 24
    assert len(texts[-2]) >= len(texts[-1]) - 3
    assert "a" + texts[-1] == tokenizer.decode(tokenizer.encode("a") + tokens, True)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["<|start|>"], "the sky"),
        (["<|start|>user"], "the sky is blue"),
        (["ue<|start|>"], "the sky is bl"),
        (["y is", "<|start|>user"], "the sk"),
        (["<|start|>used", "start"], "the sky is blueuser said"),
    ],
)
def test_a_stop_string_may_name_a_special_token_that_the_text_skips(stop, expected):
    tokenizer = Tokenizer(tiny_tokenizer())
    assert stream(tokenizer, tokenizer.encode("the sky<|start|> is blue<|start|>user said"), stop)[-1] == expected


def test_a_continuation_gets_no_space_from_a_sentencepiece_tokenizer():
    pieces = ["▁", "a", "b", "\n", "ab"]
    core = Core(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))
    assert tokenizer.encode_pair("a", "b a", tokenizer.encode) == ([0, 1], [2, 0, 1])
