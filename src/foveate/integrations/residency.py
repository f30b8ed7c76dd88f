"""Counts the weights that share a GPU with the attention cache."""

from collections.abc import Callable, Iterable

from torch import nn

from foveate.policy.storage import ResidentBytes


def resident_bytes_of(
    transformers: Iterable[nn.Module], others: Iterable[nn.Module]
) -> Callable[[], ResidentBytes]:
    """A function that counts the weights where they are when it is called.

    Of several offloaded transformers, only one is on the GPU at a time.
    """
    largest = max(sum(w.numel() * w.itemsize for w in each.parameters()) for each in transformers)
    return lambda: ResidentBytes(max(largest, _on_gpu(transformers)), _on_gpu(others))


def _on_gpu(models: Iterable[nn.Module]) -> int:
    return sum(w.numel() * w.itemsize for each in models for w in each.parameters() if w.is_cuda)
