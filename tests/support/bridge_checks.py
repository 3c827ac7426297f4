"""What the tests of Megatron-Bridge's Qwen-VL expect: the bits of the Hugging Face folder that it imported."""

from support import bridge_files
from support.results import bits
from support.tiny_qwen_vl import PIXELS, Reference
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import SamplingParams
from megaroll.checkpoints.describe import describe

QUESTION = chat("Why?", picture(0, 57, 35), picture(1, 9, 20))
PARAMS = SamplingParams(seed=0, max_tokens=5, ignore_eos=True)


def as_bridge_runs(folder, kind, processor_options=None):
    overrides = {} if kind == "qwen2_5_vl" else {"projector_hidden_act": "gelu_pytorch_tanh"}
    return megaroll.load(folder, config_overrides=overrides, processor_options=processor_options)


def results_and_tensors(folder, kind):
    tower = Reference(folder).model.model.visual if kind == "qwen2_5_vl" else None
    with as_bridge_runs(folder, kind) as engine:
        results = bits(engine.generate(QUESTION, None, PARAMS))
        return results, bridge_files.named(engine.model.state_dict(), tower)


def assert_opens(iteration, fields, base, expected):
    """As it is, and in verl's folders."""
    actor = bridge_files.as_verl_saves(iteration, fields, base, iteration.parent / "verl")
    for folder, options in ((iteration, {"tokenizer": base, "processor_options": PIXELS}), (actor, {})):
        assert not describe(folder)["unknown_settings"]
        with megaroll.load(folder, **options) as engine:
            assert bits(engine.generate(QUESTION, None, PARAMS)) == expected
