"""What the fork server of forked.py imports. It must compute nothing: torch's threads do not survive a fork."""

import gc
import importlib

for name in (
    "megaroll.loading",  # first, as in a command, so that Megatron's import is quiet
    "megaroll.cli",
    "megaroll.rl",
    "megaroll.checkpoints.convert",
    "megaroll.evaluation.sweep",
    "megaroll.server.running",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "support.forked",
):
    importlib.import_module(name)
gc.freeze()  # or a collection in a child would copy all of these pages
