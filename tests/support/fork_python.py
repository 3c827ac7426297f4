"""A stand-in for `python` that has a server fork the process. A verl job has ten, and each would import for 10 s.

`fork_python.py --serve SOCKET MODULE...` is the server, and `fork_python.py SOCKET ...` is `python ...`.
The forked process gets this one's streams, folder and environment, and each ends when the other does.
"""

import importlib
import json
import os
import signal
import socket
import sys


def ask(path, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        status = server.recv(1)
    return status[0] if status else 1


def serve(path, modules):
    """Returns in each forked process, with its connection."""
    import gc

    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # or a collection in a child would copy all of these pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{path}.new")
        listener.listen(64)
        os.rename(f"{path}.new", path)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                return client
            client.close()


def become(client):
    import atexit
    import runpy
    import threading
    import traceback

    import numpy as np
    import torch

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    arguments, folder, environment = json.loads(client.makefile("rb").readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.default_generator.seed()
    np.random.seed()
    threading.Thread(target=lambda: client.recv(1) or os._exit(1), daemon=True).start()
    arguments = [word for word in arguments if word != "-u"]
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as error:
        status = int(bool(error.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    client.send(bytes([status]))
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        become(serve(sys.argv[2], sys.argv[3:]))
    sys.exit(ask(sys.argv[1], sys.argv[2:]))
