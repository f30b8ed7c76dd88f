"""Real processes, forked from a server that has imported the heavy packages once."""

import multiprocessing
import os
import socket

import pytest
import torch

_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_HEAVY = ["foveate.train.trainer", "diffusers.pipelines.wan.pipeline_wan", "peft", "pytest"]
_CONTEXT.set_forkserver_preload(["foveate.cli", *_HEAVY])

cpu_ranks = pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks are on the CPU")


def _run(environment, threads, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(threads)
    function(*arguments)


def _wait(environments, threads, function, arguments, timeout):
    started = [
        _CONTEXT.Process(target=_run, args=(environment, threads, function, arguments))
        for environment in environments
    ]
    for process in started:
        process.start()
    try:
        for process in started:
            process.join(timeout)
        return [process.exitcode for process in started]
    finally:
        for process in started:
            process.kill()


def alone(function, *arguments):
    """The exit status of `function(*arguments)`, in a process with as many threads as this one."""
    return _wait([{}], torch.get_num_threads(), function, arguments, 300)[0]


def as_ranks(count, function, *arguments, timeout=300):
    """The exit statuses of `count` processes in the environment that torchrun would give them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environments = [
        {**shared, "WORLD_SIZE": str(count), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(count)
    ]
    return _wait(environments, 1, function, arguments, timeout)
