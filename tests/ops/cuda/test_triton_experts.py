"""The fused experts have the bits of `ExpertLayer.forward`, which the checkpoints' tests hold to Megatron's."""

import pytest
import torch
from support.kernel_cases import normals
from support.new_blocks import build, with_random_tensors
from support.triton_interpreter import INTERPRETING

from megaroll.models.architecture import Experts

pytest.importorskip("triton")
from megaroll.models.executors.cuda import CudaExecutor
from megaroll.ops.cuda import experts as kernels
from megaroll.ops.experts import RouterSettings

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs")]
GROUPED = {"score_function": "sigmoid", "expert_bias": True, "num_groups": 3, "group_topk": 2, "scaling_factor": 2.3}


@pytest.mark.parametrize(
    ("dtype", "has_biases", "fields"),
    [
        (torch.bfloat16, True, {"num_experts": 5, "topk": 3, "ffn_hidden_size": 24}),
        (
            torch.float32,
            False,
            {"num_experts": 9, "topk": 6, "shared_ffn_hidden_size": 7, "shared_gate": True} | GROUPED,
        ),
        (torch.float16, False, {"num_experts": 6, "topk": 1, "pre_softmax": True, "shared_ffn_hidden_size": 7}),
    ],
)
def test_a_layer_has_the_bits_of_its_forward(device, tiny, dtype, has_biases, fields):
    experts = Experts(**{"layers": (0,), "ffn_hidden_size": 5} | fields)
    checkpoint, tensors = with_random_tensors(
        tiny(num_hidden_layers=1), experts=experts, add_bias_linear=has_biases, dtype=dtype
    )
    router = tensors["decoder.layers.0.mlp.router.weight"]
    router[3] = router[1]  # equal scores, of which the lower expert wins
    model = build(checkpoint, device, dtype=None)
    (layer,) = model.decoder.layers
    x = normals(0)(7 if INTERPRETING else 3000, 64).to(device, dtype)
    layer.self_attention = torch.nn.Identity()
    layer.mlp.routes = []
    with torch.no_grad():
        expected = x + layer.mlp(layer.pre_mlp_layernorm(x))[0]
        assert torch.equal(CudaExecutor([layer]).run(x, None, {}, None), expected)
    theirs, ours = layer.mlp.routes
    assert ours.tolist() == theirs.tolist()


def test_any_logits_give_a_token_different_experts_that_exist(device):
    logits = torch.tensor([[torch.nan] * 6, [-torch.inf] * 6, [0, -0.0, 0, -1, -torch.nan, -2]], device=device)
    counts = torch.zeros(2, dtype=torch.int32, device=device)
    routing = kernels.route(logits, RouterSettings(6, 3, "softmax_after_topk"), counts, first_expert=1)
    assert routing.experts.tolist() == [[0, 1, 2], [0, 1, 2], [0, 1, 4]] and counts.tolist() == [3, 2]
    assert sorted(routing.members[0].tolist()) == [1, 4, 7] and sorted(routing.members[1, :2].tolist()) == [2, 5]
