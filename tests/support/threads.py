"""Calls of one engine from several threads and processes. As a script, it forks after generating on 2 threads."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import megaroll
from megaroll import Regex, SamplingParams, rl

TIMEOUT = 120  # only against hangs
REENTRANT_CALLS = {
    "generate": lambda engine, _: engine.generate([[1]]),
    "score": lambda engine, _: engine.score([[1]], [[2]]),
    "stream": lambda engine, _: next(engine.stream([[1]])),
    "step": lambda engine, _: engine.step(),
    "run_engine": lambda engine, _: engine.run_engine(),
    "update_weights": lambda engine, folder: engine.update_weights(folder),
    "sleep": lambda engine, _: engine.sleep(),
    "close": lambda engine, _: engine.close(),
}


def wait_until(condition, releasing):
    """From inside a step's callback, which holds the lock `releasing` once."""
    deadline = time.monotonic() + TIMEOUT
    releasing.release()
    try:
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.001)
    finally:
        releasing.acquire()


def error_in_a_child(function):
    """The message of what `function` raises in a forked child; empty if it returns."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(TIMEOUT)
            function()
        except BaseException as error:
            os.write(write, repr(error).encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        message = pipe.read()
    assert os.waitpid(child, 0)[1] == 0, "the child hung"
    return message


def second_thread(folder):
    """On each of two ranks. The logits processor runs on the leader, in the middle of the first thread's call."""
    found = {"second thread": []}
    with megaroll.load(folder, tensor_parallel=2) as engine, ThreadPoolExecutor(1) as pool:

        def meddle(tokens, logits):
            for name in ("generate", "sleep", "update_weights") if not tokens else ():
                error = pool.submit(REENTRANT_CALLS[name], engine, folder).exception(TIMEOUT)
                found["second thread"].append(
                    "one call at a time" if "one call at a time" in str(error) else repr(error)
                )

        params = SamplingParams(max_tokens=3, ignore_eos=True, logits_processor=meddle)
        results = engine.generate([[1]], sampling_params=params)
        brief = SamplingParams(max_tokens=2)
        rollouts = rl.rollout(engine, [[1]], sampling_params=brief, environment=lambda _: engine.score([[1]], [[2]]))
        found["environment"] = rollouts.groups[0][0].error
        found["forked"] = error_in_a_child(lambda: engine.generate([[1]]))
        results += engine.generate([[1]], sampling_params=SamplingParams(max_tokens=3, ignore_eos=True))
    return found | {"finished": [result.finish_reason for result in results]}


def fork_after_generating(folder):
    def generate(engine):
        params = SamplingParams(max_tokens=4, seed=1, structured_output=Regex("[a-z ]+"))
        results = engine.generate(["Once upon a time"] * 4, sampling_params=params)
        torch.ones(1 << 20).exp()  # torch's own parallel loops share the threads
        return [result.generated_log_probs for result in results]

    def in_new_engine():
        with megaroll.load(folder, num_threads=2) as engine:
            return generate(engine)

    def check(results):
        assert results == expected

    expected = in_new_engine()
    assert error_in_a_child(lambda: check(in_new_engine())) == ""
    with megaroll.load(folder, num_threads=2) as engine:
        check(generate(engine))
        assert error_in_a_child(lambda: check(generate(engine))) == ""
        check(generate(engine))
    assert torch.get_num_threads() == 2


if __name__ == "__main__":
    torch.set_num_threads(2)
    fork_after_generating(sys.argv[1])
