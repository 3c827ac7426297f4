"""The layers of one of transformers' vision towers, as an Architecture."""

from megaroll.checkpoints.huggingface import spellings
from megaroll.models.architecture import Architecture


def of_sizes(
    *, num_layers: int, hidden_size: int, ffn_hidden_size: int, num_heads: int, hidden_act: str, epsilon: float
) -> Architecture:
    """A plain vision transformer's: LayerNorm, biases, no gate and no query groups. It has no vocabulary."""
    return Architecture(
        num_layers=num_layers,
        hidden_size=hidden_size,
        ffn_hidden_size=ffn_hidden_size,
        num_attention_heads=num_heads,
        num_query_groups=num_heads,
        kv_channels=hidden_size // num_heads,
        vocab_size=1,
        padded_vocab_size=1,
        max_positions=1,
        normalization="LayerNorm",
        layernorm_epsilon=epsilon,
        activation=spellings.read_activation(hidden_act),
        gated_linear_unit=False,
        add_bias_linear=True,
    )
