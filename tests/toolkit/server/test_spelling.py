from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megaroll.checkpoints.tokenizers import NullTokenizer
from megaroll.server.spelling import Speller


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    core = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    speller = Speller(PreTrainedTokenizerFast(tokenizer_object=core))
    assert [speller.text(token) for token in (1, 2, 3, 4)] == ["a", " a", "bytes:\\xc3", "token_id:4"]


def test_models_whose_tokens_are_only_numbers():
    assert Speller(NullTokenizer(vocab_size=10, eod=9)).text(5) == "5"
    assert Speller(None).text(5) == "token_id:5"
