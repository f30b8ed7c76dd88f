"""A replayed call launches what a fresh one would."""

import ctypes

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import foveate
from foveate.kernels import attend, content, replay, select
from foveate.kernels.cuda import build
from foveate.ops.order import layout_of
from tests import oracle
from tests.oracle import DEVICE, KERNELS

CPU = torch.device("cpu")


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(replay, "_replays", lambda device: True)
    monkeypatch.setattr(replay, "_stream", lambda device: 0)


def copy(source, target):
    def launcher(source, target, size, stream):
        ctypes.memmove(target, source, size)

    replay.launch_by_address(launcher, [source, target, source.nbytes])


def test_new_inputs_give_new_outputs_without_running_the_function(on_cpu):
    calls = []

    @replay.replayed
    def swapped(a, b):
        calls.append(a.shape)
        middle, outputs = [torch.empty_like(a) for _ in "ab"], [torch.empty_like(a) for _ in "ab"]
        for source, target in zip([a, b, *middle], [*middle, *outputs[::-1]], strict=True):
            copy(source, target)
        return tuple(outputs)

    x = torch.randn(5)
    pairs = [(x, x), (torch.randn(5), torch.randn(5)), (torch.randn(70), torch.randn(70))] * 2
    results = [swapped(*pair) for pair in pairs]
    torch.testing.assert_close(results, [pair[::-1] for pair in pairs])
    assert calls == [(5,), (70,)]
    with pytest.raises(RuntimeError, match="a view"):
        replay.replayed(lambda a: copy(a[1:], torch.empty(4)) or ())(x)


@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("text", [0, 5])
def test_the_kernels_callers_only_allocate_and_launch(on_cpu, monkeypatch, backend, text):
    class Kernel:
        def __call__(self, *_, **__):
            launches.append(self)
            return self

        def __getattr__(self, name):
            return self

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda *_: Kernel())
    monkeypatch.setattr(build, "_loaded", lambda *_: None)
    monkeypatch.setattr(build.driver, "cuLaunchKernel", Kernel())
    monkeypatch.setattr(build, "_checked", lambda _: None)
    layout = layout_of((1, 3, 99), CPU, torch.ones(1, text, dtype=torch.bool) if text else None)
    x, logits = (torch.empty(1, 297 + text, 3, n, dtype=torch.bfloat16) for n in (64, 32))
    keep, logits = torch.ones(1, 3, len(layout.queries) // 128), logits.transpose(1, 2).contiguous()
    seen, counts = set(), []
    for _ in range(2):
        launches = []
        with Watch():
            selection = select.select(x, x, *layout[:2], layout.keys, keep, 297, backend)
            call = attend.Call(x, x, x, selection, *layout, not text)
            state = attend.forward(call, backend, int8=True)
            attend.backward(call, attend.Upstream(*state[:2], *state), backend)
            content.arranged(x, x, *content.order_by(logits, layout.keys, 297), layout.keys, 0)
        counts.append(len(launches))
    assert seen <= {"detach", "empty", "empty_like", "new_empty"} and counts[0] == counts[1] > 20


def fresh_inputs(tokens):
    return oracle.randn(2, tokens, 3, 128, dtype=torch.bfloat16, device=DEVICE)


def results(inputs, text, backend):
    def run(*x, **more):
        return foveate.attention(*x, grid=(5, 25, 40), text_tokens=text, backend=backend, **more)

    with torch.no_grad():
        rounded = run(*inputs, int8=True)
    return [rounded, *oracle.with_gradients(run, inputs, [inputs[0].detach()])]


def assert_as_unrecorded(got, inputs, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_replays", lambda device: False)
        want = results(inputs, *options)
    assert all(map(torch.equal, got[:3], want[:3]))
    assert max(oracle.error(a, b.double()) for a, b in zip(got, want, strict=True)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("text", [0, 7])
def test_replays_and_cuda_graphs_follow_their_inputs(backend, text):
    for inputs in [fresh_inputs(5000 + text) for _ in range(2)]:
        assert_as_unrecorded(results(inputs, text, backend), inputs, text, backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(inputs, text, backend)
    for size in range(1, 600):  # which pushes the graph's tables out of their caches
        layout_of((1, 1, size), DEVICE)
    for x in inputs:
        x.detach().normal_()
    graph.replay()
    assert_as_unrecorded(captured, inputs, text, backend)


@pytest.mark.gpu
def test_the_compiler_may_capture_it():
    def run(*x):
        return foveate.attention(*x, grid=(7, 25, 24)) + 1

    compiled = torch.compile(run, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for inputs in [fresh_inputs(4200) for _ in range(4)]:
            assert torch.equal(compiled(*inputs), run(*inputs))
