"""Processes that stay up between tests and run functions as the workers of a group, without Ray."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from contextlib import chdir
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

from tests.support.command import ROOT
from trainer.runtime.comm import Communicator


class Ranks:
    def __init__(self, device, size, spawn=False):
        """Forks share their seconds of imports. Only with `spawn` do ranks see later variables."""
        self.device, self._size, self._processes = device, size, []
        self._spawn = spawn or torch.cuda.is_available()  # CUDA does not survive a fork

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []

    def run(self, workers, function):
        """Return function(comm) from each of the first `workers` processes."""
        if not self._processes:
            self._start()
        pipes = self._pipes[:workers]
        try:
            for pipe in pipes:
                pipe.send_bytes(cloudpickle.dumps((workers, function)))
            results = {}
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                for pipe in wait(waiting):
                    failure, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert not failure, failure
        except BaseException:
            self.__exit__()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def _start(self):
        context = multiprocessing.get_context("spawn" if self._spawn else "forkserver")
        context.set_forkserver_preload(["tests.support.runs"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = (theirs, self.device, rank, self._size, f"{self._folder.name}/store")
            self._processes.append(context.Process(target=_serve, args=arguments))
            with chdir(ROOT):  # the fork server does not inherit our path
                self._processes[-1].start()
            self._pipes.append(ours)


def _serve(pipe, device, rank, size, store):
    gc.freeze()  # the imports hold no garbage to look for
    # With a host name of its own, each NCCL rank may use the one GPU.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    if device == "cuda":  # a worker compiles one model, and these processes dozens
        torch._dynamo.config.recompile_limit = 256
    backend, device = ("nccl", "cuda:0") if device == "cuda" else ("gloo", "cpu")
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), size, rank)
    groups = {workers: dist.new_group(range(workers)) for workers in range(2, size + 1)}
    while True:
        workers, function = cloudpickle.loads(pipe.recv_bytes())
        try:
            reply = (
                None,
                function(Communicator(torch.device(device), rank, workers, groups.get(workers))),
            )
        except Exception:
            reply = traceback.format_exc(), None
        pipe.send_bytes(cloudpickle.dumps(reply))
