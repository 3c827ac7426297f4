"""math-verify, in a process of its own.

Its own time limit is a signal, which works only on the main thread, and cannot interrupt a power such as 9^9^9^9. The
limit here is on CPU time, so that a busy machine changes no grade.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

MAX_SECONDS = 5.0
_MAX_BYTES = 4 << 30
_READY = "ready\n"

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[str]] = {}  # by our pid, since a forked child needs its own


def verify(text: str, answers: Sequence[str]) -> tuple[bool, str | None] | None:
    """Whether the answer in `text` equals one of `answers`, and that answer. None past the limit on time or memory."""
    with _lock:
        worker = _workers.pop(os.getpid(), None) or _start()
        assert worker.stdin is not None and worker.stdout is not None
        line = ""
        try:
            print(json.dumps([text, answers, MAX_SECONDS]), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
        finally:
            if line:
                _workers[os.getpid()] = worker
            else:
                _end(worker)
    return (found[0], found[1]) if line and (found := json.loads(line)) else None


def _start() -> subprocess.Popen[str]:
    from megaroll.base.errors import MegarollError

    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-W", "ignore", __file__]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)
    if worker.stdout is None or worker.stdout.readline() != _READY:
        _end(worker)
        raise MegarollError("math-verify did not start, for the reason above; install it again.")
    return worker


def _end(worker: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _end_ours() -> None:
    if (worker := _workers.pop(os.getpid(), None)) is not None:
        _end(worker)


def _serve() -> None:
    import logging

    import math_verify

    logging.disable(logging.CRITICAL)
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    print(_READY, end="", file=replies, flush=True)
    for line in sys.stdin:
        text, answers, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        found = math_verify.parse(text, parsing_timeout=None)
        golds = (math_verify.parse(f"\\boxed{{{answer.strip('$')}}}", parsing_timeout=None) for answer in answers)
        is_right = any(math_verify.verify(gold, found, timeout_seconds=None) for gold in golds)
        print(json.dumps([is_right, _vote(found)]), file=replies, flush=True)


def _vote(found: list[Any]) -> str | None:
    """A number is spelled as those that are compared without math-verify."""
    with contextlib.suppress(Exception):
        return str(Fraction(str(found[0]))) if getattr(found[0], "is_Number", False) else str(found[0])
    return None


if __name__ == "__main__":
    _serve()
