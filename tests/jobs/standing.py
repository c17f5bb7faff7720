"""Jobs that take a few steps and then draw no batch, for good or for a good reason: `standing.py NAME`.

Most need no torch, which keeps them cheap.
"""

import ast
import code
import ctypes
import inspect
import itertools
import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time

import dltop


def steps(count=10):
    for _ in dltop.watch(range(count), name="steps"):
        time.sleep(0.1)
    print("READY", flush=True)


def read_loss(library):
    """Spins in native code, as a CUDA sync does."""
    lock = ctypes.c_int()
    library.pthread_spin_init(ctypes.byref(lock), 0)
    library.pthread_spin_lock(ctypes.byref(lock))
    library.pthread_spin_lock(ctypes.byref(lock))


def spins():
    read_loss(ctypes.CDLL(None))


def spins_with_the_gil():
    read_loss(ctypes.PyDLL(None))


def loops():
    attempts = 0
    while not os.path.exists("/nowhere"):
        attempts += 1


def loops_on_a_thread():
    trainer = threading.Thread(target=lambda: (steps(), loops()))
    trainer.start()
    while trainer.is_alive():
        trainer.join(0.1)


def fits():
    import torch

    torch.set_num_threads(1)
    model, rows = torch.nn.Linear(8, 8), torch.ones(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        model(rows).sum().backward()
        optimizer.step()
        time.sleep(0.05)


def beats():
    while True:
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        time.sleep(0.1)


def beside_helpers():
    multiprocessing.get_context("fork").Process(target=beats, daemon=True).start()
    threading.Thread(target=beats, daemon=True).start()
    for _ in dltop.watch(range(80)):
        time.sleep(0.1)
    threading.Event().wait()


def retries():
    logging.basicConfig(filename=os.path.join(os.path.dirname(os.environ["DLTOP_DIR"]), "log"))
    while True:
        try:
            raise ConnectionRefusedError("no answer " * 400)
        except OSError:
            logging.exception("once more")
            time.sleep(0.03)


def rewrites():
    while True:
        with open(os.path.join(os.path.dirname(os.environ["DLTOP_DIR"]), "checkpoint"), "wb") as file:
            file.write(bytes(1 << 18))
            time.sleep(0.2)


def outlives_its_child():
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    context.Process(target=os._exit, args=(3,)).start()
    answers.get()


def evaluates_in_a_child():
    code = "import dltop, itertools, time\nfor _ in dltop.watch(itertools.count()): time.sleep(0.2)"
    subprocess.run([sys.executable, "-c", code])


def polls():
    while not os.path.exists("/nowhere"):
        time.sleep(0.05)


def logs():
    while True:
        print("#" * 700, file=sys.stderr, flush=True)


def read_ahead():
    queue.Queue().get()


def leaves_a_thread():
    threading.Thread(target=read_ahead).start()


def leaves_a_child():
    child = multiprocessing.get_context("fork").Process(target=read_ahead)
    child.start()
    print("CHILD", child.pid, flush=True)


def compiles():
    tree = ast.parse(inspect.getsource(inspect))
    while True:
        ast.unparse(tree)


def saves():
    with tempfile.TemporaryFile(buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
            time.sleep(0.2)


def fills():
    rows = []
    while True:
        rows.append(b"x" * (1 << 20))
        time.sleep(0.2)


def builds():
    code = "import time\nuntil = time.time() + 2.5\nwhile time.time() < until: sum(range(10**6)), time.sleep(0.05)"
    for unit in itertools.count():
        subprocess.run([sys.executable, "-Sc", code, str(unit)])


def delegates():
    threading.Thread(target=compiles, daemon=True).start()
    threading.Event().wait()


def prompts():
    code.interact()


if __name__ == "__main__":
    steps()
    globals()[sys.argv[1]]()
