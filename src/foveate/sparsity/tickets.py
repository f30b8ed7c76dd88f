"""How compiled code reaches an object that was made for one pass.

It sees only a ticket: a number in a tensor, which an opaque operator redeems. All blocks and steps
thus share their graphs, whatever was decided for them.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

TAGS = (torch.Tag.cudagraph_unsafe,)
"""For operators that redeem tickets."""

_ISSUED: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NUMBERS = itertools.count()


def issue(holder: Any) -> Tensor:
    number = next(_NUMBERS)
    _ISSUED[number] = holder
    ticket = torch.tensor([number], device="cpu")
    ticket.holder = holder  # type: ignore[attr-defined]  # lives while a graph holds its ticket
    return ticket


def redeem(ticket: Tensor) -> Any:
    return _ISSUED[int(ticket)]
