"""Each kind of tokenizer that Megatron's arguments name, against the library that training used."""

import base64
import io
import json
import random
import shutil

import pytest
import sentencepiece
import transformers
from megatron.core.tokenizers.text.libraries.tiktoken_tokenizer import TikTokenTokenizer
from support import stock_megatron as stock
from support.tiny_hf import TEXT, tiny_tokenizer
from tokenizers import normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import megaroll
from megaroll import SamplingParams
from megaroll.base.errors import CheckpointError
from megaroll.checkpoints import hub
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint
from megaroll.checkpoints.tokenizers import load_tokenizer

ARGS = stock.LLAMA_ARGS | {"padded_vocab_size": 384, "vocab_size": None, "max_position_embeddings": 256}
WORDS = [*TEXT.split(), " ", "  ", "\n", "\r\n", "\t", "2024", "don't", "HTTPServer", "café", "東京", "🙂", "a/b", "ﬁ"]


@pytest.fixture
def run_with(trained, legacy):
    return lambda **args: legacy(trained(ARGS).state, **ARGS | args)


def check(run, encode, decode, size, end, **options):
    rng = random.Random(0)
    texts = [rng.choice(["", " "]).join(["x", *rng.choices(WORDS, k=8)][rng.randrange(2) :]) for _ in range(40)]
    with megaroll.load(run, device="cpu", **options) as engine:
        results = engine.generate(texts, sampling_params=SamplingParams(max_tokens=1))
        assert [result.prompt_tokens for result in results] == [encode(text) for text in texts]
        assert engine.model.architecture.vocab_size == size
        (ended,) = engine.generate("sky", sampling_params=SamplingParams.greedy(logit_bias={end: 100}))
        assert (ended.generated_tokens, ended.finish_reason, ended.generated_text) == ([end], "stop", "")
    tokenizer = open_checkpoint(run).load_tokenizer(options.get("tokenizer"))
    whole = [tokens for tokens in map(encode, texts) if tokenizer.unk_token_id not in tokens]
    assert whole and [tokenizer.decode(tokens) for tokens in whole] == [decode(tokens) for tokens in whole]


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},  # as Llama's
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["don't"]},
        {"model_type": "unigram", "normalization_rule_name": "identity"},
    ],
    ids=["llama", "bpe", "unigram"],
)
def test_sentencepiece(settings, run_with, tmp_path):
    model = io.BytesIO()
    common = {"vocab_size": 340, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_writer=model, **common, **settings)
    (tmp_path / "pieces.model").write_bytes(model.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    run = run_with(tokenizer_type="GPTSentencePieceTokenizer", tokenizer_model=str(tmp_path / "pieces.model"))
    check(run, theirs.encode, theirs.decode, len(theirs), theirs.eos_id())
    exported = transformers.AutoTokenizer.from_pretrained(convert(run, tmp_path / "hf", to="hf"))
    assert exported.encode(TEXT) == theirs.encode(TEXT)


def test_gpt2_bpe_saved_on_windows_and_moved_beside_the_run(run_with, tmp_path):
    bpe = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    vocab = bpe["vocab"] | {"<|endoftext|>": len(bpe["vocab"])}
    theirs = transformers.GPT2Tokenizer(vocab=vocab, merges=[tuple(pair) for pair in bpe["merges"]])
    run = run_with(
        tokenizer_type="GPT2BPETokenizer", vocab_file="/cluster/gpt2-vocab.json", merge_file="/cluster/gpt2-merges.txt"
    )
    (run / "gpt2-vocab.json").write_text(json.dumps(vocab), "utf-8-sig")
    merges = "\n".join(["#version: 0.2", *map(" ".join, bpe["merges"]), "", ""])
    (run / "gpt2-merges.txt").write_text(merges, "utf-8-sig", newline="\r\n")
    check(run, theirs.encode, theirs.decode, len(vocab), len(vocab) - 1)


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktoken(pattern, run_with, tmp_path):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    merges = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]["merges"]
    pieces = [bytes([byte]) for byte in range(256)] + [b"PS", b"/b", b"20", b"  ", b"\r\n"]
    pieces += [bytes(byte_of[letter] for letter in "".join(pair)) for pair in merges]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    (path := tmp_path / "tekken.json").write_text(json.dumps(entries))
    theirs = TikTokenTokenizer(str(path), num_special_tokens=10, pattern=pattern, vocab_size=320)
    settings = {"tiktoken_pattern": pattern, "tiktoken_num_special_tokens": 10, "vocab_size": 320}
    run = run_with(tokenizer_type="TikTokenizer", tokenizer_model=str(path), **settings)
    check(run, theirs.text_to_ids, theirs.tokenizer.decode, 320, theirs.eos_id)


def test_huggingface_tokenizer_named_lost_and_overridden(run_with, tmp_path, caplog):
    theirs, folder = tiny_tokenizer(), tmp_path / "words"
    theirs.save_pretrained(folder)
    run = run_with(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    expected = (theirs.encode, theirs.decode, len(theirs), theirs.eos_token_id)
    check(run, *expected)

    moved = folder.rename(tmp_path / "elsewhere")
    check(run, *expected, tokenizer=moved)
    check(run, *expected, tokenizer=theirs)
    with megaroll.load(run, device="cpu") as engine:
        by_ids, by_text = engine.generate([[1, 2], "sky"], sampling_params=SamplingParams(max_tokens=2))
    assert len(by_ids.generated_tokens) == 2 and "no tokenizer" in by_text.error
    assert "--tokenizer" in caplog.text and "padding included" in caplog.text

    (moved / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="Cannot load the tokenizer"):
        megaroll.load(run, tokenizer=moved)


def test_a_chat_model_ends_at_every_token_of_its_generation_config(run_with, tmp_path):
    tiny_tokenizer().save_pretrained(folder := tmp_path / "words")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1]}))
    run = run_with(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    for source in (run, convert(run, tmp_path / "hf", to="hf")):
        with megaroll.load(source, device="cpu") as engine:
            (ended,) = engine.generate("sky", sampling_params=SamplingParams.greedy(logit_bias={1: 100}))
        assert (ended.generated_tokens, ended.finish_reason) == ([1], "stop")


@pytest.mark.parametrize(("recent", "size"), [(True, 100), (False, 101)])
def test_null_tokenizer_of_either_release(recent, size, trained, tmp_path):
    """0.16 puts the end token on top of vocab_size; the release with null_tokenizer_eod_id counts it in."""
    args = {name: value for name, value in trained().args.items() if recent or name != "null_tokenizer_eod_id"}
    stock.save_legacy([trained().state], args | {"vocab_size": 100}, tmp_path)
    with megaroll.load(tmp_path, device="cpu") as engine:
        result, words = engine.generate(["5 17 3", "hello"], sampling_params=SamplingParams.greedy(max_tokens=3))
        assert (engine.model.architecture.vocab_size, engine.model.end_tokens) == (size, (size - 1,))
    assert result.prompt_tokens == [5, 17, 3] and result.generated_text.split() == [*map(str, result.generated_tokens)]
    assert "NullTokenizer" in words.error


def test_a_tokenizer_from_the_hub_is_the_one_that_transformers_chooses(tmp_path, monkeypatch):
    """MiniMax-M2 names GPT-2's class, which cuts text its own way. Only the model_type tells transformers so."""
    theirs, repository, snapshot = tiny_tokenizer(), tmp_path / "repository", tmp_path / "snapshot"
    theirs.backend_tokenizer.normalizer = normalizers.Lowercase()
    theirs.save_pretrained(repository)
    (repository / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    (repository / "config.json").write_text(json.dumps({"model_type": "minimax_m2"}))

    def download(_, files):
        return shutil.copytree(repository, snapshot, ignore=lambda _, names: set(names) - set(files))

    monkeypatch.setattr(hub, "cached", lambda *_: None)
    monkeypatch.setattr(hub, "download", download)
    assert load_tokenizer("megaroll-tests/words").encode(TEXT) == theirs.encode(TEXT)


def test_a_cached_hub_model_opens_without_the_network(tiny, tmp_path, monkeypatch, capfd):
    repository, commit = tmp_path / "models--megaroll-tests--tiny", "0" * 40
    shutil.copytree(tiny("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "download", lambda *_, **__: pytest.fail("asked the hub"))
    capfd.readouterr()
    checkpoint = open_checkpoint("megaroll-tests/tiny")
    assert checkpoint.load_tokenizer("megaroll-tests/tiny").encode(TEXT) == tiny_tokenizer().encode(TEXT)
    assert describe("megaroll-tests/tiny")["parameters"] == describe(tiny("llama"))["parameters"]
    assert capfd.readouterr().err == ""
