"""How the attention cache is held within its budget. It depends on sizes, never on free memory."""

from typing import NamedTuple

from foveate.policy.config import Config
from foveate.policy.shapes import CallShape, Device

Band = tuple[int, ...]
"""Neighbouring far groups of ranks, by their offsets, whose states are stored merged."""

GPU_SHARE = 0.4  # of what the weights leave
_ACTIVATIONS = 24  # hidden states; an uncompiled Wan block peaks at about 16
_CPU_BYTES = 4 * 2**30


class Room(NamedTuple):
    """Bytes."""

    device: float
    host: float


class ResidentBytes(NamedTuple):
    """The bytes of the transformers, and of a pipeline's other models that are on the GPU."""

    weights: int = 0
    others: int = 0


def room_for(config: Config, device: Device, shape: CallShape, resident: ResidentBytes) -> Room:
    """What the settings allow a request's cache."""
    own: float = _CPU_BYTES
    if device.memory is not None:
        hidden = shape.batch * shape.tokens * shape.heads * shape.head_dim * shape.itemsize
        left = device.memory - resident.weights
        own = max(0, min(GPU_SHARE * left, left - resident.others - _ACTIVATIONS * hidden))
    own = own if config.cache_gib is None else config.cache_gib * 2**30
    host = 2 * own if config.offload_gib is None else config.offload_gib * 2**30
    return Room(own, 0 if device.memory is None else host)


class Needs(NamedTuple):
    """For one layer, on the busiest rank.

    Attributes:
        rows: batch times heads times tokens.
        selection: its bytes, with those of the keys' order.
        anchors: how many of that size are stored. CFG branches may share one.
        far: groups of ranks in other nodes. Each of the `branches` stores its own states of them.
        shares_selection: a layer with no cache still keeps its selection for the other branches.
    """

    rows: int
    head_dim: int
    itemsize: int
    selection: int
    anchors: float
    branches: int = 1
    far: int = 0
    shares_selection: bool = False


class Storage(NamedTuple):
    """The first `layers` have a cache, and the first `resident` of those keep it on the device.

    Attributes:
        itemsize: bytes for a value. 1 is an integer, with a scale for each token and head.
        layer_bytes: of one layer's cache.
        selection_layers: how many further layers keep only a selection, of `selection` bytes.
    """

    itemsize: int = 1
    bands: tuple[Band, ...] = ()
    layer_bytes: int = 0
    layers: int = 0
    resident: int = 0
    selection_layers: int = 0
    selection: int = 0

    @property
    def far(self) -> int:
        return sum(map(len, self.bands))

    @property
    def used(self) -> Room:
        device = self.layer_bytes * self.resident + self.selection * self.selection_layers
        return Room(device, self.layer_bytes * (self.layers - self.resident))

    def __str__(self) -> str:
        if not (self.layers or self.selection_layers):
            return "none, since no block's fits the budget" if self.layer_bytes else "none needed"
        device, host = (size / 2**30 for size in self.used)
        held = f"{self.layers} blocks, {8 * self.itemsize} bits" if self.layers else "no residuals"
        parts = [f"{device:.3g} GiB, {held}"]
        parts += [f"selections alone in {self.selection_layers} blocks"] * bool(
            self.selection_layers
        )
        parts += [f"{host:.3g} GiB more on the host"] * bool(host)
        parts += [f"far groups merged by {len(band)}" for band in self.bands[:1] if band[1:]]
        return "; ".join(parts)


def _form(needs: Needs, itemsize: int, merged: int) -> Storage:
    offsets = range(1, needs.far + 1)
    bands = tuple(tuple(offsets[at : at + merged]) for at in range(0, needs.far, merged))
    row = needs.head_dim * itemsize + 4 * (itemsize == 1)
    states = needs.branches * len(bands) * needs.rows * (row + 4)
    size = round(needs.anchors * (needs.rows * row + needs.selection)) + states
    return Storage(itemsize, bands, size, selection=needs.selection * needs.shares_selection)


def _placed(form: Storage, layers: int, room: Room) -> Storage:
    """Selections come first: CFG magnifies the error of branches that select apart."""
    size = form.layer_bytes
    for count in range(layers, 0, -1):
        selection_layers = (layers - count) * bool(form.selection)
        fitting = int((room.device - selection_layers * form.selection) // size)
        # A layer's cache that is in use and one on its way also take room on the device.
        resident = count if fitting >= count else fitting - 2
        if resident >= 0 and (count - resident) * size <= room.host:
            return form._replace(layers=count, resident=resident, selection_layers=selection_layers)
    return _selections_alone(form, layers, room)


def _selections_alone(form: Storage, layers: int, room: Room) -> Storage:
    fitting = int(room.device // form.selection) if form.selection else 0
    return form._replace(selection_layers=min(layers, fitting))


def plan_storage(needs: Needs, layers: int, room: Room) -> Storage:
    """The first that fits: fewer bits, far groups merged, host memory, and then fewer layers."""
    if not (needs.anchors or needs.far):
        return _selections_alone(_form(needs, 1, 1), layers, room)
    forms = [_form(needs, itemsize, 1) for itemsize in sorted({needs.itemsize, 2, 1}, reverse=True)]
    forms += [_form(needs, 1, 2**n) for n in range(1, (2 * needs.far - 1).bit_length())]
    on_device = (_placed(form, layers, room._replace(host=0)) for form in forms)
    whole = (storage for storage in on_device if storage.layers == layers)
    return next(whole, _placed(forms[-1], layers, room))
