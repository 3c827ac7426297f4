"""The megaroll command in a real process that dies, or whose disk is full, at a chosen point."""

import functools
import itertools
import os
import resource
import signal
import sys

from support import forked
from support.command import MEGAROLL, finish


def killed_at(step, folder):
    """SIGKILL just before the command's change number `step` to the files under `folder`."""
    changes = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event == "os.rename") and str(arguments[0]).startswith(str(folder)) and next(changes) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def full_at(size):
    """Writing fails at byte `size` of any file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def torn_at(size):
    """The process dies within the write that passes byte `size` of a file, as abruptly as by SIGKILL."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    full_at(size)


def run_with(fault, *arguments):
    """`fault()` is called in the new process. Both of its streams come back as `stderr`."""
    with forked.started(MEGAROLL, *arguments, before=functools.partial(_prepare, fault)) as process:
        return finish(process)


def _prepare(fault):
    os.dup2(2, 1)
    sys.dont_write_bytecode = True
    fault()
