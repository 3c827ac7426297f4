"""The training pass on the Triton kernels."""

import pytest
import torch
from support import gradient_cases as cases
from support import training

import megaroll
from megaroll import rl

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

CASES = [
    (cases.dense, torch.bfloat16, 5, 30, 7),
    (cases.grouped, torch.float32, [3, 0, 70, 1], 37, 70),
    (cases.grouped, torch.bfloat16, [0, 5], 70, 16),
    (cases.rowwise, torch.float32, 3, 37, True),
    (cases.softmax, torch.float32, 2100, 2111),
    (cases.attention, torch.float32, 140, 1, 22, 70, True, "interleaved"),
    (cases.attention, torch.bfloat16, 70, 2, 16, None, False, "halves"),
    (cases.attention, torch.float32, 70, 1, 16, None, False, None, False),
    (cases.attention, torch.float32, 20, 1, 136, 9, True, None, True, 0.8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, (case[0].__name__, *case[1:]))))
def test_gradients_are_torchs(device, case):
    function, dtype, *arguments = case
    cases.assert_close(*function(device, dtype, *arguments), 1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.usefixtures("few_programs")
def test_a_frugal_pass_has_the_engines_bits_and_transformers_gradients(device, tiny):
    from transformers import AutoModelForCausalLM

    folder = tiny("mixtral", num_hidden_layers=1)
    prompts, continuations = [list(range(1, 19))] * 2 + [[7]], [[3, 4], [5, 6], [8]]
    model = rl.training_model(folder, device=device, dtype="float32")
    values, entropies = rl.log_probs(
        model, prompts, continuations, return_entropy=True, recompute=True, max_batch_tokens=20
    )
    with megaroll.load(folder, device=device, dtype="float32", kv_cache_tokens=256) as engine:
        scored = engine.score(prompts, continuations)
    assert [each.tolist() for each in values] == [result.generated_log_probs for result in scored]
    torch.cat(values + entropies).sum().backward()

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, continuation in zip(prompts, continuations, strict=True):
        every = theirs(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        (every[range(len(every)), continuation].sum() - (every.exp() * every).sum()).backward()
    found, expected = (each.weight.grad.cpu() for each in (model.embedding.word_embeddings, theirs.model.embed_tokens))
    assert training.relative_error(found[: len(expected)], expected) < 1e-4
