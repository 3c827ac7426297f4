"""Damaged checkpoints, tokenizers and adapters either work or give one line that names them."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import torch
import yaml
from safetensors.torch import load_file
from support import stock_megatron as stock
from support import tiny_vlm
from support.fuzzing import fuzz
from support.lora import save_megatron, save_peft
from support.tiny_hf import TEXT, tiny_tokenizer
from support.tiny_speech import save_tiny_speech

import megaroll
from megaroll import LoRARequest, SamplingParams
from megaroll.checkpoints.codec import load_codec, open_codec
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.controllers.tokenizer import Tokenizer

ONE_TOKEN = SamplingParams(max_tokens=1, seed=0)
CONFIG = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 96,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "seq_length": 256,
    "vocab_size": 320,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "activation_func": {"_target_": "torch.nn.functional.silu"},
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "share_embeddings_and_output_weights": False,
    "generation_config": {"eos_token_id": [0]},
}


def huggingface(tiny, folder):
    shutil.copytree(tiny("qwen3_moe"), folder)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": "part.safetensors"}}))


def pytorch_bin(tiny, folder):
    shutil.copytree(tiny("gpt2"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny("gpt2") / "model.safetensors"), folder / "pytorch_model.bin")


def vision(tiny, folder):
    tiny_vlm.save_tiny_vlm("idefics3", folder)


def torch_dist(tiny, folder, family="mixtral"):
    convert(tiny(family), folder, to="megatron")
    shutil.rmtree(folder / "iter_0000000" / "tokenizer")
    return folder / "iter_0000000"


def legacy(tiny, folder):
    args = vars(torch.load(torch_dist(tiny, folder, "llama") / "common.pt", weights_only=False)["args"])
    state = {name: tensor.read() for name, tensor in open_checkpoint(folder).tensors.items()}
    shutil.rmtree(folder)
    stock.save_legacy([state], args, folder)


def bridge(tiny, folder):
    iteration = torch_dist(tiny, folder, "llama")
    torch.save({"iteration": 0}, iteration / "common.pt")
    tokenizer = {"tokenizer_type": "NullTokenizer", "vocab_size": 319}
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": CONFIG, "tokenizer": tokenizer}))


def nemo(tiny, folder):
    torch_dist(tiny, folder, "llama").rename(folder / "weights")
    (folder / "latest_checkpointed_iteration.txt").unlink()
    (folder / "context").mkdir()
    (folder / "context/model.yaml").write_text(yaml.safe_dump({"config": CONFIG, "tokenizer": {"model_path": "/none"}}))


@pytest.mark.parametrize(
    ("save", "only", "rounds"),
    [
        (huggingface, ["config.json", "generation_config.json", "*.safetensors*"], 60),
        (pytorch_bin, ["config.json", "*.bin"], 40),
        (vision, ["config.json", "*processor_config.json"], 20),
        (torch_dist, None, 60),
        (legacy, ["*.pt"], 50),
        (bridge, ["*.yaml"], 40),
        (nemo, ["*.yaml"], 30),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_checkpoints(save, only, rounds, tiny, tmp_path):
    save(tiny, folder := tmp_path / "model")
    tokenizer, tried = tiny_vlm.tokenizer() if save is vision else tiny_tokenizer(), set()

    def read():
        checkpoint = open_checkpoint(folder)
        assert all(tensor.read().shape == tensor.shape for tensor in checkpoint.tensors.values())
        if (model := repr((checkpoint.architecture, checkpoint.end_tokens, checkpoint.image_settings))) not in tried:
            tried.add(model)
            with megaroll.load(folder, tokenizer=tokenizer, device="cpu", kv_cache_tokens=512) as engine:
                prompt = tiny_vlm.chat("Hi", tiny_vlm.picture(0)) if save is vision else [1, 2]
                engine.generate([prompt], sampling_params=ONE_TOKEN)

    fuzz(folder, read, rounds, only, ["processor_config.json"])


def test_speech_models(tmp_path):
    save_tiny_speech(tmp_path)
    fuzz(tmp_path, lambda: open_checkpoint(tmp_path), 30, ["config.json"])
    speech = open_checkpoint(tmp_path).architecture.speech
    fuzz(tmp_path, lambda: load_codec(tmp_path, open_codec(tmp_path), speech, torch.device("cpu")), 6, ["codec.pth"])


@pytest.mark.parametrize("kind", ["transformers", "bare", "sentencepiece", "gpt2", "tiktoken"])
def test_tokenizers(kind, tmp_path):
    core = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    if kind == "transformers":
        tiny_tokenizer().save_pretrained(tmp_path)
    elif kind == "bare":
        (tmp_path / "tokenizer.json").write_text(json.dumps(core))
    elif kind == "gpt2":
        (tmp_path / "vocab.json").write_text(json.dumps(core["model"]["vocab"]))
        (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, core["model"]["merges"])))
    elif kind == "tiktoken":
        entries = [{"token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
        (tmp_path / "tokenizer.json").write_text(json.dumps(entries))
    else:
        settings = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]), model_writer=(model := io.BytesIO()), **settings
        )
        (tmp_path / "tokenizer.model").write_bytes(model.getvalue())

    def read():
        tokenizer = Tokenizer(TokenizerSource(places=(tmp_path,), num_special_tokens=8).load())
        try:
            tokenizer.decode(tokenizer.encode("Café, 東京!"), skip_special_tokens=True)
        except megaroll.MegarollError as error:  # fails one prompt, which is named in place of the file
            assert "The tokenizer cannot read this text" in str(error)

    fuzz(tmp_path, read, 30)


@pytest.fixture(scope="module")
def engine(tiny):
    with megaroll.load(tiny(), device="cpu", kv_cache_tokens=512) as engine:
        yield engine


@pytest.mark.parametrize("kind", ["safetensors", "bin", "bridge", "nemo", "fiddle"])
def test_adapters(kind, engine, tiny, tmp_path):
    if kind == "safetensors":
        save_peft(tiny(), tmp_path, new_tokens=["<tool>"], rank_pattern={"k_proj": 2}, alpha_pattern={"v_proj": 3})
    elif kind == "bin":
        save_peft(tiny(), tmp_path, safetensors=False, target_modules=["q_proj", "up_proj", "lm_head"])
    else:
        save_megatron(engine.model.architecture, tmp_path, kind=kind)
    lora = LoRARequest("damaged", 1, tmp_path)

    def read():
        engine.remove_lora(1)
        engine.add_lora(lora)
        engine.generate([[1, 2]], sampling_params=SamplingParams(max_tokens=1, seed=0, lora=lora))

    fuzz(tmp_path, read, 40, ["adapter_*", "*.yaml", "io.json", ".metadata", "*_0.distcp"], ["Adapter 'damaged'"])
