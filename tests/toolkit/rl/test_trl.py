"""With TRL's own GRPOTrainer."""

import datasets
import peft
import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from megaroll import rl


@pytest.mark.parametrize(
    ("prompt", "adapter"),
    [("Once upon a time", None), ([{"role": "user", "content": "why"}], peft.LoraConfig(target_modules="all-linear"))],
    ids=["text", "chat-with-lora"],
)
def test_completions_come_from_the_trainers_newest_weights(tiny, tmp_path, monkeypatch, prompt, adapter):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    first_scores = []

    def rollout_func(prompts, trainer):
        before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
        found = rl.trl_rollout_func(prompts, trainer, kv_cache_tokens=1024)
        torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
        assert len({*map(tuple, found["completion_ids"])}) == len(prompts) == 4
        for ids, completion, values in zip(
            found["prompt_ids"], found["completion_ids"], found["logprobs"], strict=True
        ):
            with torch.no_grad():
                logits = trainer.model(torch.tensor([ids + completion])).logits[0, len(ids) - 1 :]
            expected = (logits / 0.7).log_softmax(-1)[range(len(completion)), completion]
            assert values == pytest.approx(expected.tolist(), abs=1e-4)
        first_scores.append(logits[0])
        return found

    settings = GRPOConfig(
        output_dir=tmp_path,
        max_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        temperature=0.7,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=str(tiny()),
        reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": [prompt] * 4}),
        rollout_func=rollout_func,
        peft_config=adapter,
    ).train()
    assert len(first_scores) == 3 and (first_scores[0] - first_scores[2]).abs().max() > 0.01
