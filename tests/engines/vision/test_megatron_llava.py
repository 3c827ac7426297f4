"""Megatron-LM's LLaVA and NeMo's NeVA, against stock megatron-core's LLaVAModel."""

import json

import pytest
import torch
import yaml
from megatron.core import dist_checkpointing
from safetensors.torch import load_file
from support import forked, stock_llava, stock_megatron, tiny_vlm, vision_ranks
from support.checkpoint_runs import offered_overrides
from support.results import bits
from support.tiny_vlm import picture
from support.vision_ranks import IMAGES, PARAMS, PROMPTS

import megaroll
from megaroll import rl
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint

KINDS = list(stock_llava.ARGS)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of checkpoints, and what each rank found."""
    root = tmp_path_factory.mktemp("llava")
    with stock_megatron.on_cpu():
        for kind in KINDS:
            stock_megatron.save_dist(stock_llava.build(kind), stock_llava.ARGS[kind], root / kind / "whole")
    result = forked.run_ranks(2, vision_ranks.__file__, root)
    assert result.returncode == 0, result.stderr[-5000:]
    return root, [json.loads((root / f"{rank}.json").read_text()) for rank in range(2)]


def stock_values(model, kind, found):
    """The stock model's log-probabilities of the tokens in `found`."""
    each = zip(PROMPTS, IMAGES, (tokens for tokens, *_ in found), strict=True)
    return [stock_llava.log_probs(model, kind, *case)[range(len(case[2])), case[2]] for case in each]


def assert_close(found, values):
    assert [error for *_, error, _ in found] == [None] * len(PROMPTS)
    for (_, log_probs, *_), expected in zip(found, values, strict=True):
        assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_saved_at_tp_2_matches_the_stock_model_in_every_layout(launch, kind):
    root, ranks = launch
    alone = vision_ranks.loaded(root / kind / "torch_dist", kind)
    with stock_megatron.on_cpu():
        assert_close(alone, stock_values(stock_llava.build(kind), kind, alone))
    assert (
        open_checkpoint(root / kind / "legacy", config_overrides=stock_llava.OVERRIDES[kind]).saved_layout[
            "tensor_parallel"
        ]
        == 2
    )
    assert vision_ranks.loaded(root / kind / "legacy", kind) == alone
    for found in ranks:
        assert found[kind]["loaded tensor"] == found[kind]["loaded pipeline"] == alone


@pytest.mark.parametrize("kind", KINDS)
def test_an_attached_llava_gives_exact_log_probs_and_the_stock_gradients(launch, kind):
    with stock_megatron.on_cpu():
        model, reference = stock_llava.build(kind), stock_llava.build(kind)
        alone = vision_ranks.attached(model)
        with torch.enable_grad():
            torch.cat(stock_values(reference, kind, alone["bits"])).sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, atol=2e-4, rtol=1e-3, msg=name)
    assert model.vision_model.conv1.weight.grad.abs().max() > 0.01
    for found in [alone] + [rank[kind][f"attached {name}"] for rank in launch[1] for name in vision_ranks.LAYOUTS]:
        assert found["bits"] == alone["bits"]
        assert found["log_probs"] == [log_probs for _, log_probs, *_ in alone["bits"]]
        assert found["grad"] is None or found["grad"] == pytest.approx(alone["grad"], abs=2e-4)


def test_an_attached_engine_follows_the_tower_and_its_mask(tmp_path):
    with stock_megatron.on_cpu():
        model = stock_llava.build("clip", causal=True)
        with megaroll.attach(model, vocab_size=128) as engine:
            before = bits(engine.generate(PROMPTS, IMAGES, PARAMS))
            model.vision_model.conv1.weight.mul_(-1)
            after = bits(engine.generate(PROMPTS, IMAGES, PARAMS))
        assert_close(after, stock_values(model, "clip", after))
        rl.save_checkpoint(model, tmp_path, 1)
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True, False]
    assert vision_ranks.loaded(tmp_path, "clip") == after


def test_stock_megatron_loads_what_we_convert(launch, tmp_path):
    source = launch[0] / "siglip" / "legacy"
    convert(source, tmp_path / "run", to="megatron", config_overrides=stock_llava.OVERRIDES["siglip"])
    with stock_megatron.on_cpu():
        model, original = stock_llava.build("siglip", seed=5), stock_llava.build("siglip")
        stock_megatron.load_dist(model, tmp_path / "run" / "iter_0000001")
    torch.testing.assert_close(stock_megatron.weights(model), stock_megatron.weights(original), rtol=0, atol=0)


def test_what_cannot_be_known_or_run_is_refused_by_name(launch, tmp_path):
    source, heads = launch[0] / "siglip" / "whole", stock_llava.OVERRIDES["siglip"]
    with pytest.raises(CheckpointError, match="give vision_num_attention_heads"):
        open_checkpoint(source)
    for name, value in {"use_tile_tags": True, "vision_model_type": "radio", "language_model_type": "hf://x"}.items():
        with pytest.raises(UnsupportedError, match=name):
            open_checkpoint(source, config_overrides=heads | {name: value})
    with pytest.raises(UnsupportedError, match="final_norm=True"):
        convert(source, tmp_path / "hf", to="hf", config_overrides=heads | {"image_token_index": 5})


def test_text_and_tiles_for_a_checkpoint_whose_tokenizer_has_no_placeholder(launch):
    tiling = {"use_tiling": True, "max_num_tiles": 6, "use_thumbnail": True}
    wide = picture(3, 66, 30)
    with megaroll.load(
        launch[0] / "siglip" / "whole", config_overrides=stock_llava.OVERRIDES["siglip"] | tiling
    ) as engine:
        tokens, image_dict = engine.text_generation_controller.tokenize_prompt("5 <image> 7", wide)
        (result,) = engine.generate("5 <image>", wide, megaroll.SamplingParams(prompt_logprobs=True, stop="x"))
    whole = wide.resize((32, 16))
    tiles = [whole.crop((0, 0, 16, 16)), whole.crop((16, 0, 32, 16)), wide]
    assert tokens == [5] + [-200] * 12 + [7] and image_dict["num_tiles"].tolist() == [3]
    torch.testing.assert_close(image_dict["pixel_values"], stock_llava.pixels("siglip", tiles))
    assert result.error is None and len(result.prompt_log_probs) == 12 and result.generated_text


@pytest.mark.parametrize(
    ("size", "weighted", "grid"),
    [((20, 20), False, (1, 1)), ((40, 40), False, (2, 2)), ((30, 100), False, (1, 3)), ((90, 60), True, (3, 2))],
)
def test_the_grid_of_tiles(size, weighted, grid):
    settings = {"side": 16, "max_num_tiles": 6, "use_thumbnail": False, "use_area_weighted_aspect_ratio": weighted}
    assert image_processors.Tiler(processor=None, **settings)._grid(*size) == grid


def save_nemo(folder, tensors, config):
    """NeMo 2's layout, written with stock `dist_checkpointing`."""
    (folder / "weights").mkdir(parents=True)
    shards = {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(f"module.{name}", tensor)
        for name, tensor in tensors.items()
    }
    with stock_megatron.on_cpu():
        dist_checkpointing.save(shards, str(folder / "weights"))
    tiny_vlm.tokenizer().save_pretrained(folder / "context" / "nemo_tokenizer")
    (folder / "context" / "model.yaml").write_text(yaml.safe_dump({"config": config}))
    return folder


@pytest.mark.parametrize("tower", ["HFCLIPVisionConfig", "CLIPViTConfig"])
def test_a_neva_checkpoint_gives_the_results_of_the_llava_it_came_from(tiny_vlm_folder, tmp_path, tower):
    source = tiny_vlm_folder("clip")
    whole = open_checkpoint(source, config_overrides={"vision_feature_layer": -1})
    tensors = {
        name if name.startswith("vision_") else f"language_model.{name}": whole.read(name) for name in whole.tensors
    }
    projector = {"projector_type": "mcore_mlp", "bias_activation_fusion": False}
    if tower == "HFCLIPVisionConfig":
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("vision_")}
        for name, tensor in load_file(source / "model.safetensors").items():
            if "vision_tower." in name:
                tensors[
                    "vision_model.vision_model." + name.partition("vision_tower.")[2].removeprefix("vision_model.")
                ] = tensor
            elif "projector.linear_" in name:
                tensors[f"vision_projection.{0 if 'linear_1' in name else 2}.{name.rpartition('.')[2]}"] = tensor
        projector = {}
    language = {"_target_": "nemo.collections.llm.gpt.model.llama.LlamaConfig", "num_layers": 2, "hidden_size": 64}
    language |= {"ffn_hidden_size": 96, "num_attention_heads": 4, "num_query_groups": 2, "seq_length": 1024}
    language |= {"normalization": "RMSNorm", "layernorm_epsilon": 1e-6, "add_bias_linear": False}
    language |= {"activation_func": {"_target_": "torch.nn.functional.silu"}, "gated_linear_unit": True}
    language |= {"position_embedding_type": "rope", "rotary_base": 10000, "rotary_percent": 1.0}
    config = {
        "_target_": "nemo.collections.vlm.neva.model.llava.LlavaConfig",
        "language_transformer_config": language | {"share_embeddings_and_output_weights": False},
        "vision_transformer_config": {
            "_target_": f"nemo.collections.vlm.vision.base.{tower}",
            "num_attention_heads": 4,
        },
        "vision_projection_config": projector,
    }
    folder, question = save_nemo(tmp_path / "neva", tensors, config), tiny_vlm.chat("Why?", picture(0))
    with megaroll.load(folder) as ours, megaroll.load(source) as theirs:
        wanted = bits(theirs.generate(question, None, PARAMS))
        assert bits(ours.generate(question, None, PARAMS)) == wanted
    with megaroll.load(convert(folder, tmp_path / "hf", to="hf")) as converted:
        assert bits(converted.generate(question, None, PARAMS)) == wanted

    assert open_checkpoint(folder).unknown_settings == {}
    config["vision_transformer_config"] |= {"patch_gain": 2, "qk_l2_norm": True, "add_class_token": True}
    config["vision_projection_config"] = projector | {"skip": True, "input_size": 32}
    (folder / "context" / "model.yaml").write_text(yaml.safe_dump({"config": config}))
    names = ["vision_projection_config.skip", *(f"vision_transformer_config.{n}" for n in ("patch_gain", "qk_l2_norm"))]
    assert list(open_checkpoint(folder).unknown_settings) == names
    assert open_checkpoint(folder, config_overrides=dict.fromkeys(names)).unknown_settings == {}


def test_rope_arguments_that_the_multimodal_scripts_do_not_pass(tmp_path):
    """LLaVAModel has no interpolation factor, and pretrain_vlm.py passes rotary_base only from 0.20."""

    def rope(kind, overrides=None, **args):
        parser_019 = {"lr_decay_style": "linear", "yarn_beta_fast": None, "stream_ckpt_dequant": True}
        args = stock_llava.ARGS[kind] | parser_019 | {"position_embedding_type": "rope", "rotary_base": 500} | args
        with stock_megatron.on_cpu():
            state = stock_megatron.weights(stock_llava.build(kind, position_embedding_type="rope"))
        folder = stock_megatron.save_legacy([state], args, tmp_path)
        return open_checkpoint(folder, config_overrides=overrides or stock_llava.OVERRIDES[kind]).architecture.rope

    found = rope("siglip", rotary_seq_len_interpolation_factor=4)
    assert (found.base, found.interpolation_factor) == (500, None)
    with pytest.raises(CheckpointError, match="does not show which trained it") as error:
        rope("clip")
    assert [rope("clip", overrides).base for overrides in offered_overrides(error.value)] == [500, 10000]
    assert rope("clip", logit_dtype=None, attn_logit_softcapping=None).base == 500
