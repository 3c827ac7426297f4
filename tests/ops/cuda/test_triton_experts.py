"""The fused experts have the bits of `ExpertLayer.forward`, which the checkpoints' tests hold to Megatron's."""

import pytest
import torch
from support.kernel_cases import normals
from support.new_blocks import build, with_random_tensors
from support.triton_interpreter import INTERPRETING

from megaroll.models.architecture import Experts
from megaroll.models.parallel.collectives import tree_sum
from megaroll.models.training.grouped_experts import add_outputs

pytest.importorskip("triton")
from megaroll.models.executors.cuda import CudaExecutor
from megaroll.ops.cuda import experts as kernels
from megaroll.ops.cuda import products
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


@pytest.mark.parametrize(("num_experts", "runs"), [(96, 32), (12, 4)])
def test_the_ranks_sums_add_up_to_the_bits_of_one_rank(device, num_experts, runs):
    """The reference is torch's own additions in bfloat16, with zeros for the experts that a token lacks."""
    tokens, topk, dtype = 16, 5, torch.bfloat16
    experts = normals(1)(tokens, num_experts).topk(topk).indices.sort().values
    rows = normals(2)(tokens, topk, 32).to(dtype)
    dense = rows.new_zeros(tokens, num_experts, 32).scatter(1, experts[..., None].expand_as(rows), rows)
    expected = tree_sum([sum(run.unbind(1)) for run in dense.chunk(runs, 1)])
    assert not torch.equal(expected, sum(rows.unbind(1)))
    for ranks in (1, 4):
        assert kernels.holds_subtrees(num_experts, ranks) and not kernels.holds_subtrees(num_experts, 3)
        sums = []
        for first in range(0, num_experts, size := num_experts // ranks):
            is_held = (experts >= first) & (experts < first + size)
            parts = rows.where(is_held[..., None], torch.nan).view(1, -1, 32).to(device)
            held = kernels.Held(num_experts, range(first, first + size))
            sums.append(kernels.combine(parts, experts.int().to(device), None, dtype, held))
        assert torch.equal(products.add_parts(torch.stack(sums), dtype).cpu(), expected)


def test_a_shared_experts_gate_reads_the_whole_of_a_wide_row(device):
    rows, out, x = normals(3)(3, 2, 1100).to(device)
    gate = normals(4)(1, 1100).to(device) / 30
    found = kernels.combine(rows[None], None, None, rows.dtype, kernels.Held.all_of(4), kernels.Shared(out, x, gate))
    torch.testing.assert_close(found, rows + out * (x * gate).sum(1, keepdim=True).sigmoid(), atol=1e-5, rtol=1e-5)


def test_replayed_experts_may_come_in_any_order(device):
    experts = torch.tensor([[7, 0, 6, 1], [2, 5, 2, 4], [3, 2, 1, 0]], device=device)
    rows = (2.0 ** torch.arange(12, device=device))[:, None].requires_grad_()
    out = add_outputs(rows, experts, 8)
    assert out[:, 0].tolist() == [0xF, 0xF0, 0xF00]
    out.backward(torch.tensor([[1.0], [2.0], [3.0]], device=device))
    assert rows.grad[:, 0].tolist() == [1] * 4 + [2] * 4 + [3] * 4


def test_a_rank_may_get_far_more_than_its_share_of_the_rows(device):
    x, *weights = (normals(seed)(70, 32).to(device, torch.bfloat16) for seed in range(3))
    counts = torch.tensor([67, 3], dtype=torch.int32, device=device)
    stack = products.Stack(weights)
    found = products.multiply(x, stack, dtype=torch.float32, routed=products.Routed(counts, ranks=16))
    pairs = zip(x.split([67, 3]), weights, strict=True)
    assert torch.equal(found, torch.cat([products.multiply(*pair, dtype=torch.float32) for pair in pairs], 1))
