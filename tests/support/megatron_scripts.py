"""What the ranks run for tests/toolkit/test_megatron_inference.py."""

import asyncio

from megatron.core import parallel_state
from megatron.core.inference.sampling_params import SamplingParams
from support import stock_megatron as stock

from megaroll import inference, rl

ARGS = stock.LLAMA_ARGS
PROMPTS = ["5 6 7", "9 8", "1 2 3 4 5 6"]


class Digits:
    """In the manner of Megatron's tokenizers. It starts every text with a BOS token."""

    vocab_size = stock.VOCAB_SIZE
    bos = 126
    eod = None

    def tokenize(self, text):
        return [self.bos, *map(int, text.split())]

    def detokenize(self, tokens):
        return "".join(f"{token} " for token in tokens)


def on_ranks(folder, fields):
    params = SamplingParams(**fields, top_n_logprobs=2)
    layout = {"tensor_model_parallel_size": 2}
    with stock.on_cpu(**layout):
        model = stock.build(ARGS | layout)
        stock.load_dist(model, folder)
        with inference.MegatronLLM(model=model, tokenizer=Digits()) as llm:
            results = llm.generate(PROMPTS, params) if llm.is_primary_rank else None

        wrapped = inference.GPTInferenceWrapper(model, inference.StaticInferenceContext(4, 64))
        engine = inference.StaticInferenceEngine(inference.TextGenerationController(wrapped, Digits()))

        async def stream():
            ids = [engine.add_request(prompt, sampling_params=params, streaming=True) for prompt in PROMPTS]
            await engine.run_engine_async()
            return [[output async for output in engine.get_stream_generator(each)][-1] for each in ids]

        last = asyncio.run(stream())
        engine.close()

        replica = parallel_state.get_data_parallel_rank()
        hooks = rl.pretrain_hooks(
            lambda _: {"replica": replica, "examples": [replica] * (1 + replica)}, tokenizer=Digits()
        )
        return {
            "coordinated": results and [result.generated_tokens for result in results],
            "streamed": [list(output.generated_tokens) for output in last],
            "top": last[0].generated_top_n_logprobs,
            "figures": hooks["non_loss_data_func"]([model]),
        }
