"""A torchrun job on two nodes, which are network namespaces of one machine.

It needs Linux, root and iproute2. The nodes reach each other and nothing else.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_ADDRESSES = "10.0.0.1", "10.0.0.2"


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


class Nodes:
    def __init__(self) -> None:
        self.names = [f"fov{os.getpid()}{side}" for side in "ab"]  # of a namespace and its link

    def join(self) -> None:
        first, second = self.names
        _ip(f"link add {first} netns {first} type veth peer name {second} netns {second}")
        for name, address in zip(self.names, _ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev {name}")
            _ip(f"-n {name} link set {name} up")
            _ip(f"-n {name} link set lo up")

    def start(
        self, node: int, ranks: int, command: Sequence[object], restarts: int = 0, **options: Any
    ) -> "subprocess.Popen[Any]":
        """A node's torchrun. `options` go to `Popen`."""
        torchrun = (
            f"--nnodes 2 --nproc-per-node {ranks} --max-restarts {restarts} --rdzv-backend c10d "
            f"--rdzv-endpoint {_ADDRESSES[0]}:29400 --rdzv-id job --local-addr {_ADDRESSES[node]} "
            f"--rdzv-conf is_host={node == 0},keep_alive_interval=2"
        )
        name, python = self.names[node], [sys.executable, "-m", "torch.distributed.run"]
        words = ["ip", "netns", "exec", name, *python, *torchrun.split(), *map(str, command)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": name, "OMP_NUM_THREADS": "1"}
        # Or else a surviving torchrun never tells a new one where the store is.
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return subprocess.Popen(words, env=environment, **options)

    def lose(self, node: int) -> None:
        """Kill every process of a node, with no warning."""
        found = subprocess.run(["ip", "netns", "pids", self.names[node]], capture_output=True)
        for number in found.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(number), signal.SIGKILL)


@contextlib.contextmanager
def two_nodes() -> Iterator[Nodes]:
    nodes = Nodes()
    with contextlib.ExitStack() as stack:
        for node, name in enumerate(nodes.names):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
            stack.callback(nodes.lose, node)
        nodes.join()
        yield nodes
