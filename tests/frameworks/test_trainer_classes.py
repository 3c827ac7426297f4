"""`attach` and `megaroll.rl` on the models that Megatron-Bridge and slime build with classes of their own."""

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend
from support import forked, live_checks, trainer_classes
from support.new_blocks import sample
from support.paths import needs

import megaroll
from megaroll.base.errors import UnsupportedError

pytestmark = needs(trainer_classes.BRIDGE)
KINDS = ["gemma2", "gemma3", "olmoe", "minimax_m2"]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("slime", marks=needs(trainer_classes.SLIME))])
def test_the_engine_and_the_gradients_are_those_of_their_own_forward_pass(kind, tmp_path):
    assert trainer_classes.check(kind, tmp_path, 1) == []


def test_on_two_tensor_parallel_ranks(tmp_path):
    """Bridge's OLMoE has no forward pass there."""
    kinds = ["gemma2", "gemma3", "minimax_m2", *["slime"] * trainer_classes.SLIME.exists()]
    found = forked.run(tmp_path, {kind: (2, trainer_classes.check, kind, tmp_path / kind, 2) for kind in kinds})
    assert {kind: len(ranks[0]) for kind, ranks in found.items() if ranks[0]} == {"minimax_m2": 6}


def test_gemma_2_without_a_mask_runs_flex_attention_to_the_same_end():
    with trainer_classes.installed():
        model = trainer_classes.build("gemma2")
        with megaroll.attach(model, **live_checks.SMALL) as engine:
            prompt, tokens, expected = sample(engine)[0]
        ids = torch.tensor([prompt + tokens[:-1]])
        rows = model(ids, torch.arange(ids.shape[1])[None], None)[0, len(prompt) - 1 :].log_softmax(-1)
        assert rows[range(len(tokens)), tokens].tolist() == pytest.approx(expected, abs=1e-4)


def attention(model):
    return model.decoder.layers[2].self_attention


def halve(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs) / 2


@pytest.mark.parametrize(
    ("kind", "fields", "change", "cause"),
    [
        ("gemma2", {"attention_backend": AttnBackend.local}, None, "Gemma2FlexDotProductAttention"),
        ("gemma2", {"apply_query_key_layer_scaling": True}, None, "apply_query_key_layer_scaling"),
        ("gemma2", {}, lambda model: setattr(attention(model).core_attention, "window_size", None), "window"),
        ("gemma2", {}, lambda model: setattr(attention(model).core_attention, "softcap", 9.0), "softcap"),
        ("gemma2", {}, lambda model: setattr(model.config, "query_pre_attn_scalar", 9), "softmax_scale"),
        ("gemma2", {}, lambda model: halve(model.embedding), "replaced `forward`"),
        ("gemma3", {"is_vision_language": True}, None, "is_vision_language"),
        ("gemma3", {}, lambda model: setattr(model.config, "window_size", 3), "window of 4 tokens"),
        ("gemma3", {}, lambda model: model.rotary_pos_emb.rope_local.inv_freq.mul_(2), "RoPE"),
        ("gemma3", {}, lambda model: setattr(model.config, "rope_scaling_factor", 2.0), "RoPE"),
        ("gemma3", {}, lambda model: setattr(attention(model).linear_proj.post_layernorm, "eps", 0.1), "eps"),
        ("olmoe", {"num_query_groups": 2}, None, "k_layernorm"),
        ("minimax_m2", {}, lambda model: setattr(attention(model).q_layernorm, "eps", 0.1), "eps"),
        ("minimax_m2", {"qk_l2_norm": True}, None, "qk_l2_norm"),
    ],
)
def test_what_they_compute_otherwise_is_refused(kind, fields, change, cause):
    with trainer_classes.installed():
        model = trainer_classes.build(kind, **fields)
        if change:
            change(model)
        with pytest.raises(UnsupportedError, match=cause):
            megaroll.attach(model, **live_checks.SMALL)
