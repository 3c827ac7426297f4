"""A tiny speech model, and plain references for it: transformers' Qwen3 and Llama, and a codec with no state."""

import json
import sys

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from support.paths import ROOT

from megaroll import SpeechParams, VoiceReference

sys.path.insert(0, str(ROOT / "scripts"))
from benchmarks import speech_model

CODES, FIRST, END = 41, 259, 257
SHAPE = speech_model.Shape(
    **{"width": 48, "slow_layers": 2, "fast_layers": 2, "heads": 4, "groups": 2, "head_size": 16, "inner": 96},
    **{"codes": CODES, "later_codes": 32, "latent": 32, "encoder": 2, "decoder": 32, "codec_layers": 2},
)
SMALL = {"kv_cache_tokens": 4096}


def save_tiny_speech(folder, seed=0, change=None):
    """`change(tensors)` edits the transformers' weights."""
    speech_model.save(folder, SHAPE, seed)
    if change is not None:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
    return folder


def never_ending(tensors):
    """The end token's logit is 0, which is never among the best few."""
    tensors["text_model.model.embeddings.weight"][END] = 0


def lasting(frames, seed=0, **fields):
    """For a model that is `never_ending`."""
    return SpeechParams(**{"max_frames": frames, "seed": seed, "top_k": 6} | fields)


def voice(seed=0, frames=21):
    return VoiceReference("A sample.", codes=np.random.default_rng(seed).integers(CODES, size=(10, frames)))


def chirp(seconds, rate=44100):
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 * time + 300 * time**2))).astype(np.float32)


def bits(results):
    names = ("generated_tokens", "generated_log_probs", "frames", "frame_log_probs", "finish_reason", "error")
    return [[getattr(result, name) for name in names] for result in results]


def frames_only(engine, texts, params, reference=None):
    """By the lower level, which leaves the codec out. `reference` is one for all, or a list."""
    given = zip(texts, reference if isinstance(reference, list) else [reference] * len(texts), params, strict=True)
    ids = [engine.scheduler.add_request(text, None, *rest) for text, *rest in given]
    engine.run_engine()
    return [engine.scheduler.completed_request_pool.pop(each) for each in ids]


class Reference:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.slow = self._build(transformers.Qwen3Model, config["text_config"], "text_model.model.")
        self.fast = self._build(transformers.LlamaModel, config["audio_decoder_config"], "audio_decoder.")

    @torch.no_grad()
    def logits(self, result, reference=None):
        """Those of each generated token, over the semantic ids and then the end; and [frame, later codebook, code]."""
        tokens = torch.tensor(result.prompt_tokens + [FIRST + frame[0] for frame in result.frames])
        frames = torch.tensor(([] if reference is None else reference.codes.T.tolist()) + result.frames).view(-1, 10)
        table = self.weights["text_model.model.embeddings.weight"]
        rows = self.weights["audio_decoder.codebook_embeddings.weight"][frames.long() + CODES * torch.arange(10)]
        inputs, is_audio = table[tokens], tokens >= FIRST
        inputs[is_audio] = (inputs[is_audio] + rows.sum(1)) / 11**0.5
        hidden = self.slow(inputs_embeds=inputs[None]).last_hidden_state[0, len(result.prompt_tokens) - 1 :]
        slow = (hidden @ table[[*range(FIRST, FIRST + CODES), END]].T)[: len(result.generated_tokens)]
        if not result.frames:
            return slow, None
        codes = self.weights["audio_decoder.embeddings.weight"][torch.tensor(result.frames)[:, :-1]]
        fast = self.fast(inputs_embeds=torch.cat([hidden[:-1, None], codes], dim=1)).last_hidden_state[:, 1:]
        return slow, fast @ self.weights["audio_decoder.output.weight"].T

    def _build(self, kind, section, prefix):
        size, heads, groups = section["head_dim"], section["n_head"], section["n_local_heads"]
        config = kind.config_class(
            vocab_size=section["vocab_size"],
            hidden_size=section["dim"],
            intermediate_size=section["intermediate_size"],
            num_hidden_layers=section["n_layer"],
            num_attention_heads=heads,
            num_key_value_heads=groups,
            head_dim=size,
            rms_norm_eps=section["norm_eps"],
            rope_parameters={"rope_type": "default", "rope_theta": section["rope_base"]},
        )
        stored = {name.removeprefix(prefix): each for name, each in self.weights.items() if name.startswith(prefix)}
        halves = [*range(0, size, 2), *range(1, size, 2)]  # transformers rotates the halves of a head, not pairs
        state = {"embed_tokens.weight": stored["embeddings.weight"], "norm.weight": stored["norm.weight"]}
        renamed = {
            "self_attn.o_proj": "attention.wo",
            "input_layernorm": "attention_norm",
            "post_attention_layernorm": "ffn_norm",
            **{f"mlp.{part}_proj": f"feed_forward.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)},
        }
        for layer in (f"layers.{number}" for number in range(section["n_layer"])):
            state |= {f"{layer}.{new}.weight": stored[f"{layer}.{old}.weight"] for new, old in renamed.items()}
            fused = stored[f"{layer}.attention.wqkv.weight"].unflatten(0, (-1, size)).split([heads, groups, groups])
            for letter, part in zip("qkv", fused, strict=True):
                part = part if letter == "v" else part[:, halves]
                state[f"{layer}.self_attn.{letter}_proj.weight"] = part.flatten(0, 1)
                if (norm := stored.get(f"{layer}.attention.{letter}_norm.weight")) is not None:
                    state[f"{layer}.self_attn.{letter}_norm.weight"] = norm[halves]
        model = kind(config).eval()
        model.load_state_dict(state)
        model.rotary_emb.register_forward_hook(lambda *call: tuple(each.bfloat16().float() for each in call[2]))
        return model


class PlainCodec:
    """Each layer sees the whole signal at once."""

    def __init__(self, folder, encoder_window=512):
        self.weights, self.encoder_window = torch.load(folder / "codec.pth", weights_only=True), encoder_window
        self.books = ["quantizer.semantic_quantizer.quantizers.0"]
        self.books += [f"quantizer.quantizer.quantizers.{number}" for number in range(9)]

    def decode(self, frames):
        x = sum(self.entry(book, codes) for book, codes in zip(self.books, torch.tensor(frames).T, strict=True))
        x = self.transformer("quantizer.post_module", x, 128)
        for stage in ("quantizer.upsample.0", "quantizer.upsample.1"):
            x = self.convnext(f"{stage}.1", self.transposed(f"{stage}.0.conv", x, 2))
        x = self.convolve("decoder.model.0.conv", x)
        for number, stride in enumerate((8, 8, 4, 2), 1):
            block = f"decoder.model.{number}.block"
            x = self.units(block, 2, self.transposed(f"{block}.1.conv", self.snake(f"{block}.0", x), stride))
        return self.convolve("decoder.model.6.conv", self.snake("decoder.model.5", x)).tanh()[0].numpy()

    def latent(self, samples):
        x = self.convolve("encoder.block.0.conv", F.pad(torch.tensor(samples), (0, -len(samples) % 2048))[None])
        for number, stride in enumerate((2, 4, 8, 8), 1):
            block = f"encoder.block.{number}.block"
            x = self.convolve(f"{block}.4.conv", self.snake(f"{block}.3", self.units(block, 0, x)), stride)
        x = self.transformer(f"{block}.5", x, self.encoder_window)
        x = self.convolve("encoder.block.6.conv", self.snake("encoder.block.5", x))
        for stage in ("quantizer.downsample.0", "quantizer.downsample.1"):
            x = self.convnext(f"{stage}.1", self.convolve(f"{stage}.0.conv", x, 2))
        return self.transformer("quantizer.pre_module", x, 128)

    def quantize(self, x):
        codes = []
        for book in self.books:
            projected, entries = self.convolve(f"{book}.in_proj", x).T, self.weights[f"{book}.codebook.weight"]
            codes.append(F.cosine_similarity(projected[:, None], entries, dim=2).argmax(1))
            x = x - self.entry(book, codes[-1])
        return torch.stack(codes).numpy()

    def entry(self, book, codes):
        entries = self.weights[f"{book}.codebook.weight"]
        return self.convolve(f"{book}.out_proj", entries[codes.clamp(max=len(entries) - 1)].T)

    def pair(self, name):
        found = {key.removeprefix(f"{name}."): each for key, each in self.weights.items() if key.startswith(name + ".")}
        for g, v in (("weight_g", "weight_v"), [f"parametrizations.weight.original{n}" for n in (0, 1)]):
            if g in found:
                return torch._weight_norm(found[v], found[g], 0), found["bias"]
        return found["weight"], found["bias"]

    def convolve(self, name, x, stride=1, dilation=1, groups=1):
        weight, bias = self.pair(name)
        x = F.pad(x, ((weight.shape[2] - 1) * dilation + 1 - stride, 0))
        return F.conv1d(x, weight, bias, stride, dilation=dilation, groups=groups)

    def transposed(self, name, x, stride):
        return F.conv_transpose1d(x, *self.pair(name), stride)[:, : x.shape[1] * stride]

    def snake(self, name, x):
        alpha = self.weights[f"{name}.alpha"][0]
        return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)

    def units(self, block, first, x):
        for number, dilation in enumerate((1, 3, 9), first):
            unit = f"{block}.{number}.block"
            inner = self.convolve(f"{unit}.1.conv", self.snake(f"{unit}.0", x), dilation=dilation)
            x = x + self.convolve(f"{unit}.3.conv", self.snake(f"{unit}.2", inner))
        return x

    def convnext(self, name, x):
        y = self.convolve(f"{name}.dwconv.conv", x, groups=len(x)).T
        y = F.linear(F.layer_norm(y, y.shape[1:], *self.pair(f"{name}.norm"), 1e-6), *self.pair(f"{name}.pwconv1"))
        return x + (self.weights[f"{name}.gamma"] * F.linear(F.gelu(y), *self.pair(f"{name}.pwconv2"))).T

    def transformer(self, name, x, window):
        x, time = x.T, x.shape[1]
        angles = torch.arange(time)[:, None] * (1 / 10000 ** (torch.arange(0, 64, 2) / 64).double()).float()
        cos, sin = (each.float().bfloat16().float() for each in (angles.double().cos(), angles.double().sin()))
        visible = torch.ones(time, time, dtype=torch.bool).tril().triu(1 - window)

        def rotated(heads):
            even, odd = heads[..., 0::2], heads[..., 1::2]
            return torch.cat([even * cos - odd * sin, odd * cos + even * sin], dim=-1)

        def normed(x, weight):
            return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weight

        for layer in sorted({key.split(".attention.")[0] for key in self.weights if f"{name}." in key and "wo" in key}):
            w = {key[len(layer) + 1 :].removesuffix(".weight"): v for key, v in self.weights.items() if layer in key}
            fused = normed(x, w["attention_norm"]) @ w["attention.wqkv"].T
            q, k, v = (part.unflatten(1, (-1, 64)).transpose(0, 1) for part in fused.chunk(3, dim=1))
            scores = (rotated(q) @ rotated(k).mT / 8).masked_fill(~visible, -torch.inf)
            attended = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
            x = x + w["attention_layer_scale.gamma"] * (attended @ w["attention.wo"].T)
            y = normed(x, w["ffn_norm"])
            y = F.silu(y @ w["feed_forward.w1"].T) * (y @ w["feed_forward.w3"].T)
            x = x + w["ffn_layer_scale.gamma"] * (y @ w["feed_forward.w2"].T)
        return normed(x, self.weights[f"{name}.norm.weight"]).T
