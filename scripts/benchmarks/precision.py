"""How far bfloat16 and int8 move a model's predictions from float32's: perplexity, KL and the likeliest token.

    scripts/benchmark precision [--model NAME] [--text FILE]

The default text is Python's language reference, which comes with the interpreter. Nothing here is timed.
"""

import argparse
import math
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from megaroll import SamplingParams, TextEngine, load

MODES = {
    "bfloat16": {"compute_dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int8 and bfloat16": {"quantization": "int8", "compute_dtype": "bfloat16"},
}


def log_probs(engine: TextEngine, tokens: list[int]) -> Tensor:
    """Of the whole vocabulary, after each token but the last. A logits processor sees them, and forces the text."""
    rows = []

    def force(generated: list[int], logits: Tensor) -> None:
        rows.append(logits.log_softmax(-1))
        logits.fill_(-torch.inf)[tokens[1 + len(generated)]] = 0

    params = SamplingParams(max_tokens=len(tokens) - 1, temperature=0, ignore_eos=True, logits_processor=force)
    engine.generate([tokens[:1]], sampling_params=params)
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=32, help="spread evenly over the text, for the perplexity")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--kl-windows", type=int, default=2, help="how many of them give whole distributions")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))

    with ExitStack() as stack:
        exact = stack.enter_context(load(args.model, kv_cache_tokens=4096))
        tokens = exact.text_generation_controller.tokenize_prompt(text)
        if (stride := len(tokens) // args.windows) < args.length:
            raise SystemExit(f"The text has only {len(tokens):,} tokens; lower --windows or --length.")
        windows = [tokens[i * stride :][: args.length] for i in range(args.windows)]
        whole = windows[:: args.windows // args.kl_windows]

        def losses(engine: TextEngine) -> Tensor:
            results = engine.score([window[:1] for window in windows], [window[1:] for window in windows])
            return -torch.tensor([result.generated_log_probs for result in results], dtype=torch.float64).mean(1)

        exact_losses = losses(exact)
        expected = torch.cat([log_probs(exact, window) for window in whole])
        print(f"float32: perplexity {math.exp(exact_losses.mean()):.3f} on {args.windows * (args.length - 1):,} tokens")
        for name, options in MODES.items():
            with load(args.model, kv_cache_tokens=4096, **options) as engine:
                changes = losses(engine) - exact_losses
                found = torch.cat([log_probs(engine, window) for window in whole])
            rise, error = math.expm1(changes.mean()), changes.std() / math.sqrt(len(changes))
            divergence = (expected.exp() * (expected - found)).sum(1).mean()
            agreement = (expected.argmax(1) == found.argmax(1)).float().mean()
            print(
                f"{name}: perplexity {rise:+.2%} (standard error {error:.2%}); on {len(found):,} tokens, "
                f"KL {divergence:.5f} and the same likeliest token for {agreement:.1%}"
            )


if __name__ == "__main__":
    main()
