"""`megaroll.attach`: an engine on the weights of a model that is being trained."""

from os import PathLike
from typing import Any

from megaroll.assembly import new_engine
from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.engines import sizing
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.engines.weights.trainer import TrainerWeights
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.precision import set_precision


def attach(training_model: Any, *, tokenizer: Any = None, vocab_size: int | None = None, **options: Any) -> TextEngine:
    """An engine that shares the Parameters of a Megatron GPTModel or LLaVAModel: bare, wrapped, or in chunks.

    Each call uses the weights as they are then. Every rank must attach; each replica then serves its own prompts.
    """
    ranks = Ranks(EngineOptions.timeout_in(options))
    try:
        with ranks.together(ranks.world):
            chosen = EngineOptions.from_keywords(options)
            if options.pop("share_prompts", False):
                raise InvalidInputError("Attached replicas each serve their own prompts; leave share_prompts out.")
            trainer = LiveModel(training_model)
            if isinstance(tokenizer, str | PathLike):
                tokenizer = TokenizerSource().at(tokenizer).load()
            elif tokenizer is None and trainer.own:
                tokenizer = trainer.own.tokenizer
            vocab_size = trainer.vocab_size(vocab_size, Tokenizer(tokenizer).wrapped)
        ranks.locate(trainer.groups)
        trainer.finish_gathers()
        trainer.share_ends(ranks)
        with ranks.together(ranks.world):
            mtp_layers = int(chosen.speculation == "mtp")
            inference_model = trainer.new_inference_model(ranks, vocab_size, chosen.config_overrides, mtp_layers)
            set_precision(inference_model, trainer.precision(chosen.precision))
            weights = TrainerWeights(trainer, inference_model)
            weights.refresh()
        engine = new_engine(inference_model, tokenizer, options | {"share_prompts": False}, trainer.first)
    except BaseException:
        ranks.close()
        raise
    trainer.remember_vocab_size(vocab_size)
    trainer.follow(inference_model.precision)
    core = EngineCore.of(engine)
    is_sized = any(options.get(name) is not None for name in ("kv_cache_tokens", "kv_cache_memory_fraction"))
    core.weights.attach(weights, borrows_memory=sizing.commits_cache(inference_model) and not is_sized)
    core.close_callbacks.append(ranks.close)
    return engine
