"""Published weights against transformers in float32."""

import pytest
import torch
import transformers

import megaroll

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a town by the sea, " * 30]


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
@pytest.mark.heavy
def test_greedy_tokens_and_log_probabilities(name):
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    with megaroll.load(name, device="cpu") as engine:
        results = engine.generate(PROMPTS, sampling_params=megaroll.SamplingParams.greedy(max_tokens=32))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.prompt_tokens == tokenizer.encode(prompt)
        with torch.no_grad():
            logits = theirs(torch.tensor([result.prompt_tokens + result.generated_tokens[:-1]])).logits
        best = logits[0, len(result.prompt_tokens) - 1 :].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.generated_log_probs == pytest.approx(best.values.tolist(), abs=5e-4)
        assert result.generated_text == tokenizer.decode(result.generated_tokens, skip_special_tokens=True)
