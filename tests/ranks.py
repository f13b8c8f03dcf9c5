"""Runs a function in real processes that meet over gloo on loopback. They are forked, which saves the imports."""

import gc
import multiprocessing
import os
import socket
import time
import traceback

import torch
from torch._inductor.async_compile import AsyncCompile

# A copy must not collect its parent's garbage: a video encoder would wait for threads that stayed behind.
os.register_at_fork(after_in_child=gc.freeze)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(function, environment, results):
    os.environ.update(environment)
    torch.set_num_threads(1)
    AsyncCompile.pool.cache_clear()  # its threads stayed in the parent, so a compile would wait for ever
    try:
        results.send((True, function(int(environment["RANK"]))))
    except BaseException:
        results.send((False, traceback.format_exc(limit=-5)))
    else:
        results.recv()  # others may still need this rank's store
    os._exit(0)


def on_ranks(count, function, may_die=()):
    """What `function(rank)` returns on each rank. The ranks have torchrun's variables, and have joined nothing."""
    context, processes, pipes = multiprocessing.get_context("fork"), [], []
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    try:
        for rank in range(count):
            ours, theirs = context.Pipe()
            environment = {name: str(x) for name, x in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            processes.append(context.Process(target=_rank, args=(function, environment, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        deadline, outcomes = time.monotonic() + 300, []
        for rank, pipe in enumerate(pipes):
            if rank not in may_die:
                outcomes.append(pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else (False, "it hangs"))
    finally:
        for process in processes:
            process.kill()
            process.join()
    failures = [result for succeeded, result in outcomes if not succeeded]
    assert not failures, min(failures, key=lambda text: "gloo" in text)
    return [result for _, result in outcomes]


def forked(function):
    """What `function()` returns in a copy of this process."""

    def alone(_):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        return function()

    return on_ranks(1, alone)[0]
