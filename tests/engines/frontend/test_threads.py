"""Each public call is safe beside each other one, in threads and after a fork, or raises a clear error."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file
from support import command, forked, threads
from support.results import bits

import megaroll
from megaroll import SamplingParams, rl
from megaroll.base.errors import InvalidInputError

PARAMS = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
PROMPT = [[1, 2, 3]]


def generating_asleep(pool, engine, level):
    """A `generate` in another thread, in the middle of which the engine has been put to sleep."""
    started = threading.Event()

    def wait_for_sleep(tokens, logits):
        if len(tokens) == 3 and not started.is_set():
            started.set()
            threads.wait_until(lambda: engine._driver._num_pausing, releasing=engine.scheduler.lock)

    call = pool.submit(
        engine.generate, PROMPT, sampling_params=SamplingParams(logits_processor=wait_for_sleep, **PARAMS)
    )
    assert started.wait(command.TIMEOUT)
    engine.sleep(level)
    return call


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("attached", [False, True])
def test_a_call_waits_while_another_thread_has_the_engine_asleep(tiny, level, attached):
    engine = megaroll.attach(rl.training_model(tiny())) if attached else megaroll.load(tiny())
    with ThreadPoolExecutor(1) as pool, engine:
        expected = bits(engine.generate(PROMPT, sampling_params=SamplingParams(**PARAMS)))
        call = generating_asleep(pool, engine, level)
        with pytest.raises(TimeoutError):
            call.result(0.3)
        engine.wake()
        if level == 2 and not attached:
            with pytest.raises(TimeoutError):
                call.result(0.3)
            engine.update_weights(tiny())
        assert bits(call.result(command.TIMEOUT)) == expected


@pytest.mark.parametrize("end", ["close", "abort"])
def test_a_waiting_call_can_be_ended(tiny, end):
    with ThreadPoolExecutor(1) as pool, megaroll.load(tiny()) as engine:
        call = generating_asleep(pool, engine, 1)
        engine.close() if end == "close" else engine.abort(0)
        (result,) = call.result(command.TIMEOUT)
    assert result.finish_reason == "abort" and len(result.generated_tokens) == 4


@pytest.mark.parametrize("name", threads.REENTRANT_CALLS)
def test_a_logits_processor_that_calls_its_engine_fails_alone(engine, tiny, name):
    def call_back(tokens, logits):
        threads.REENTRANT_CALLS[name](engine, tiny())

    params = [SamplingParams(logits_processor=call_back, **PARAMS), SamplingParams(**PARAMS)]
    failed, other = engine.generate(PROMPT * 2, sampling_params=params)
    assert "called the engine that is running it" in failed.error
    assert bits([other]) == bits(engine.generate(PROMPT, sampling_params=params[1]))


def test_in_one_process_an_environment_can_call_its_engine(engine):
    def judge(sample):
        verdicts.extend(engine.score([sample.prompt_tokens], [sample.tokens]))

    verdicts = []
    ((sample,),) = rl.rollout(engine, PROMPT, sampling_params=SamplingParams(**PARAMS), environment=judge).groups
    assert sample.log_probs == verdicts[0].generated_log_probs


def test_an_update_fails_if_another_thread_closes_the_engine_meanwhile(tiny):
    def pairs():
        yield from load_file(tiny() / "model.safetensors").items()
        pool.submit(engine.close).result(command.TIMEOUT)

    engine = megaroll.load(tiny())
    with ThreadPoolExecutor(1) as pool, pytest.raises(InvalidInputError, match="closed"):
        engine.update_weights(pairs())


def test_with_several_ranks_a_second_thread_is_refused(tiny, tmp_path):
    ranks = forked.run(tmp_path, {"tp": (2, threads.second_thread, tiny())})["tp"]
    assert ranks[0]["second thread"] == ["one call at a time"] * 3 and "load an engine" in ranks[0]["forked"]
    assert all("called the engine that is running it" in rank["environment"] for rank in ranks)
    assert all(rank["finished"] == ["length", "length"] for rank in ranks)


@pytest.mark.heavy
def test_a_forked_child_gets_its_parents_results(tiny):
    """In a fresh interpreter, since the tests' own have one thread."""
    done = command.run(sys.executable, threads.__file__, tiny(), OMP_NUM_THREADS="2")
    assert done.returncode == 0, done.stderr


def test_a_child_refuses_an_engine_that_another_thread_was_using(tiny):
    with ThreadPoolExecutor(1) as pool, megaroll.load(tiny()) as engine:
        generating_asleep(pool, engine, 1)
        assert "load an engine" in threads.error_in_a_child(engine.wake)
