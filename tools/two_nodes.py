"""Run a script as a two-node torchrun job on one machine, in two network namespaces.

    python tools/two_nodes.py --ranks 4 --delay-ms 2 --mbit 100 -- -m foveate compare RUN

It needs Linux, root and iproute2. The nodes reach each other and nothing else.
"""

import argparse
import contextlib
import fcntl
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

_ADDRESSES = "10.0.0.1", "10.0.0.2"
_TUNSETIFF, _PLAIN_TUN = 0x400454CA, 0x1001


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


def _relay(source: int, target: int, delay: float, bits_per_second: float) -> None:
    """Carry packets one way. Not every kernel has netem."""
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        free = 0.0
        with contextlib.suppress(OSError):
            while packet := os.read(source, 2**16):
                free = max(free, time.monotonic()) + 8 * len(packet) / bits_per_second
                packets.put((free + delay, packet))

    def give() -> None:
        with contextlib.suppress(OSError):
            while True:
                due, packet = packets.get()
                time.sleep(max(0.0, due - time.monotonic()))
                os.write(target, packet)

    for job in (take, give):
        threading.Thread(target=job, daemon=True).start()


class Nodes:
    def __init__(self) -> None:
        self.names = [f"fov{os.getpid()}{side}" for side in "ab"]  # of a namespace and its link

    def join(self, delay_ms: float, mbit: float) -> None:
        first, second = self.names
        if not delay_ms:
            _ip(f"link add {first} netns {first} type veth peer name {second} netns {second}")
        else:
            ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in self.names]
            for name, end in zip(self.names, ends, strict=True):
                fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _PLAIN_TUN))
                _ip(f"link set {name} mtu 60000 netns {name}")
        for name, address in zip(self.names, _ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev {name}")
            _ip(f"-n {name} link set {name} up")
            _ip(f"-n {name} link set lo up")
        if delay_ms:  # only now, since writing to a link that is down fails
            for source, target in (ends, ends[::-1]):
                _relay(source, target, delay_ms / 1000, mbit * 1e6)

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
def two_nodes(delay_ms: float = 0, mbit: float = 1000) -> Iterator[Nodes]:
    """With a delay, the link is also held to `mbit` megabits a second each way."""
    nodes = Nodes()
    with contextlib.ExitStack() as stack:
        for node, name in enumerate(nodes.names):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
            stack.callback(nodes.lose, node)
        nodes.join(delay_ms, mbit)
        yield nodes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1, help="on each node")
    parser.add_argument("--delay-ms", type=float, default=0, help="each way")
    parser.add_argument("--mbit", type=float, default=1000, help="the delayed link's speed")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    with two_nodes(given.delay_ms, given.mbit) as nodes:
        started = [nodes.start(node, given.ranks, given.command) for node in (0, 1)]
        return max(abs(each.wait()) for each in started)


if __name__ == "__main__":
    sys.exit(main())
