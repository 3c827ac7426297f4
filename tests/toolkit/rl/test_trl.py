"""With TRL's own GRPOTrainer."""

from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from megaroll import rl
from megaroll.base.errors import MegarollError, UnsupportedError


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


class Trainer:
    """What `trl_rollout_func` reads of a GRPOTrainer, around a real peft model."""

    def __init__(self, folder, adapter, output):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if adapter is not None:
            torch.manual_seed(0)
            self.model = peft.get_peft_model(self.model, adapter)
        self.processing_class = AutoTokenizer.from_pretrained(folder)
        self.args = GRPOConfig(output, max_completion_length=6, use_cpu=True, bf16=False, report_to=[])
        self.state = SimpleNamespace(global_step=0)

    def roll_out(self):
        return rl.trl_rollout_func(["Once upon a time"], self, kv_cache_tokens=256)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "use_dora": True},
    ],
    ids=str,
)
def test_adapters_on_tied_embeddings_give_the_trainers_values(tiny, tmp_path, settings):
    trainer = Trainer(tiny(tie_word_embeddings=True), peft.LoraConfig(**settings), tmp_path)
    model = trainer.model
    for step in range(2):
        with torch.no_grad():
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter.add_(0.1 * torch.randn_like(parameter))
        trainer.state.global_step = step
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (ids,), (completion,), (values,) = trainer.roll_out().values()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        logits = model(torch.tensor([ids + completion])).logits[0, len(ids) - 1 :]
        assert values == pytest.approx(logits.log_softmax(-1)[range(len(completion)), completion].tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "lm_head"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]), "embed_tokens|lm_head"),
    ],
)
def test_adapters_that_do_not_merge_are_refused(tiny, tmp_path, adapter, cause):
    with pytest.raises(MegarollError, match=cause):
        Trainer(tiny(tie_word_embeddings=True), adapter, tmp_path).roll_out()


def test_a_hook_that_changes_the_trainers_outputs_is_refused(tiny, tmp_path):
    trainer = Trainer(tiny(), None, tmp_path)
    trainer.model.gradient_checkpointing_enable()
    trainer.model.enable_input_require_grads()  # transformers' own hook
    trainer.roll_out()
    trainer.model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(UnsupportedError, match=r"hook .* on model\.layers\.1\.mlp"):
        trainer.roll_out()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_changes_within_a_step_reach_the_rollout_and_leave_the_trainer_alone(tiny, tmp_path):
    adapter = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    trainer = Trainer(tiny(), adapter, tmp_path)
    model = trainer.model
    model.add_adapter("other", adapter)

    def check():
        with torch.no_grad():
            probe = model(torch.tensor([[1, 2, 3]])).logits
            (ids,), (completion,), (values,) = trainer.roll_out().values()
            assert torch.equal(model(torch.tensor([[1, 2, 3]])).logits, probe)
            logits = model(torch.tensor([ids + completion])).logits[0, len(ids) - 1 :]
        assert values == pytest.approx(logits.log_softmax(-1)[range(len(completion)), completion].tolist(), abs=1e-4)

    check()
    with model.disable_adapter():
        check()
    model.set_adapter("other")
    check()
    model.base_model.set_adapter(["default", "other"])
    check()
    model.set_adapter("default")
    model.get_base_model().model.norm.weight.data.mul_(2)  # as loading the best checkpoint would
    check()
    model.merge_adapter()
    check()
    model.get_base_model().model.layers[0].mlp.down_proj.unmerge()
    with pytest.raises(UnsupportedError, match="partly merged"):
        trainer.roll_out()


def test_an_adapter_that_transformers_added_is_refused(tiny, tmp_path):
    trainer = Trainer(tiny(), None, tmp_path)
    trainer.model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(UnsupportedError, match="get_peft_model"):
        trainer.roll_out()
