"""The codec: frames of codes to sound, and back. It runs on torch's own kernels, in float32."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.models.speech.codec_layers import (
    Chain,
    ConvNeXt,
    Convolution,
    Layer,
    Residual,
    Snake,
    State,
    Transformer,
    TransposedConvolution,
    Weights,
)

_ENCODER_STRIDES = (2, 4, 8, 8)
_LATENT_STRIDES = (2, 2)
_DILATIONS = (1, 3, 9)
_FRAME_WINDOW = 128
_ENCODER_WINDOW = 512

SAMPLE_RATE = 44100
FRAME_SAMPLES = math.prod(_ENCODER_STRIDES + _LATENT_STRIDES)
PIECE_FRAMES = 16  # at a time: this bounds the memory, and the work that an abort waits for


class Codec:
    """It keeps no state, so several threads may use it. It takes from `unread` the tensors that it uses."""

    def __init__(self, unread: dict[str, Callable[[], Tensor]], device: torch.device) -> None:
        self._device = device
        weights = Weights(unread, device)
        quantizer = weights.under("quantizer")
        books = quantizer.numbered("semantic_quantizer.quantizers") + quantizer.numbered("quantizer.quantizers")
        self._codebooks = [_Codebook(book) for book in books]
        self._encoder = Chain(*_encoder(weights.under("encoder.block"), quantizer))
        self._decoder = Chain(*_decoder(weights.under("decoder.model"), quantizer))

    @property
    def codebook_sizes(self) -> list[int]:
        return [len(book.entries) for book in self._codebooks]

    def decode(self, frames: np.ndarray, state: State) -> Iterator[np.ndarray]:
        """The samples of `frames` [time, codebook], a piece at a time. Calls that share a `state` continue a sound."""
        for first in range(0, len(frames), PIECE_FRAMES):
            with self._plain_torch():
                codes = torch.tensor(frames[first : first + PIECE_FRAMES].T, device=self._device)
                latent = torch.stack([book.look_up(row) for book, row in zip(self._codebooks, codes, strict=True)])
                samples = self._decoder(latent.sum(0), state)[0].tanh_().cpu().numpy()
            if not np.isfinite(samples).all():
                raise FloatingPointError("the codec's output holds NaN")
            yield samples

    def encode(self, samples: np.ndarray, between: Callable[[], None] = lambda: None) -> np.ndarray:
        """Mono samples at SAMPLE_RATE as frames [time, codebook]. Silence fills the last frame.

        `between` is called before each piece, and may raise to end the work.
        """
        state: State = {}
        pieces = []
        with self._plain_torch():
            padded = F.pad(torch.tensor(samples, dtype=torch.float32), (0, -len(samples) % FRAME_SAMPLES))
            for piece in padded.to(self._device).split(PIECE_FRAMES * FRAME_SAMPLES):
                between()
                rest = self._encoder(piece[None], state)
                codes = []
                for book in self._codebooks:
                    codes.append(book.nearest(rest))
                    rest = rest - book.look_up(codes[-1])
                pieces.append(torch.stack(codes, dim=1))
            return torch.cat(pieces).to("cpu", torch.int32).numpy()

    @contextlib.contextmanager
    def _plain_torch(self) -> Iterator[None]:
        """Whatever the caller's modes."""
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=False):
            yield


class _Codebook:
    def __init__(self, weights: Weights) -> None:
        self.entries = weights.take("codebook.weight")
        self._directions = F.normalize(self.entries, dim=1)
        self._inward = Convolution(weights.under("in_proj"))
        self._outward = Convolution(weights.under("out_proj"))

    def look_up(self, codes: Tensor) -> Tensor:
        """The fast transformer can name more entries than the later codebooks have."""
        return self._outward(self.entries[codes.clamp(max=len(self.entries) - 1)].T, {})

    def nearest(self, latent: Tensor) -> Tensor:
        return (self._directions @ self._inward(latent, {})).argmax(0)


def _encoder(blocks: Weights, quantizer: Weights) -> Iterator[Layer]:
    yield Convolution(blocks.under("0.conv"))
    for number, stride in enumerate(_ENCODER_STRIDES, 1):
        block = blocks.under(f"{number}.block")
        yield from _residual_units(block, 0)
        yield Snake(block.under(3))
        yield Convolution(block.under("4.conv"), stride)
    yield Transformer(block.under(5), _ENCODER_WINDOW)
    yield Snake(blocks.under(5))
    yield Convolution(blocks.under("6.conv"))
    for number, stride in enumerate(_LATENT_STRIDES):
        yield Convolution(quantizer.under(f"downsample.{number}.0.conv"), stride)
        yield ConvNeXt(quantizer.under(f"downsample.{number}.1"))
    yield Transformer(quantizer.under("pre_module"), _FRAME_WINDOW)


def _decoder(blocks: Weights, quantizer: Weights) -> Iterator[Layer]:
    yield Transformer(quantizer.under("post_module"), _FRAME_WINDOW)
    for number, stride in enumerate(_LATENT_STRIDES):
        yield TransposedConvolution(quantizer.under(f"upsample.{number}.0.conv"), stride)
        yield ConvNeXt(quantizer.under(f"upsample.{number}.1"))
    yield Convolution(blocks.under("0.conv"))
    for number, stride in enumerate(reversed(_ENCODER_STRIDES), 1):
        block = blocks.under(f"{number}.block")
        yield Snake(block.under(0))
        yield TransposedConvolution(block.under("1.conv"), stride)
        yield from _residual_units(block, 2)
    yield Snake(blocks.under(5))
    yield Convolution(blocks.under("6.conv"))


def _residual_units(block: Weights, first: int) -> Iterator[Layer]:
    for number, dilation in enumerate(_DILATIONS, first):
        unit = block.under(f"{number}.block")
        dilated = Convolution(unit.under("1.conv"), dilation=dilation)
        yield Residual(Snake(unit.under(0)), dilated, Snake(unit.under(2)), Convolution(unit.under("3.conv")))
