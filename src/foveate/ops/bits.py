"""The stored form of a selection: one bit per key, `[batch, heads, groups, keys / 32]` int32.

Bit `i` of word `w` stands for the key at position `32 w + i` of the key order. Read from the low
end, the set bits are sorted indices that cannot repeat. The shape does not depend on how many keys
are kept, so counts can change on the device without a recompilation or a host synchronisation.
"""

import torch
from torch import Tensor


def pack(chosen: Tensor) -> Tensor:
    """bool `[..., keys]` to int32 `[..., keys / 32]`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=chosen.device)
    octets = (chosen.unflatten(-1, (-1, 8)).to(torch.uint8) << shifts).sum(-1, dtype=torch.uint8)
    return octets.contiguous().view(torch.int32)


def unpack(selection: Tensor) -> Tensor:
    """int32 `[..., keys / 32]` to bool `[..., keys]`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=selection.device)
    octets = selection.contiguous().view(-1).view(torch.uint8)
    octets = octets.view(*selection.shape[:-1], 4 * selection.shape[-1])
    return (octets.unsqueeze(-1) >> shifts & 1).flatten(-2).bool()


def any_group(selection: Tensor) -> Tensor:
    """`[batch, heads, words]`: the keys that any group selected."""
    while (groups := selection.shape[2]) > 1:
        half = (groups + 1) // 2
        selection = selection[:, :, :half] | selection[:, :, -half:]
    return selection.sum(2, dtype=torch.int32)  # of one group, or of none
