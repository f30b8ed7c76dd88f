"""The size of a call, and what follows from it alone: its costs, and the room for its cache."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch

from foveate.devices import capacity
from foveate.ops.backends import BACKENDS, REFERENCE, resolve
from foveate.policy import costs, training
from foveate.policy.config import Config, is_dense
from foveate.policy.costs import Costs, Device, Shape
from foveate.policy.plans import Setup
from foveate.policy.storage import Needs, Room, Storage, Taken, plan_storage, room_for
from foveate.runtime.call import Call

if TYPE_CHECKING:
    from foveate.distributed.group import Group, Share


class Model(NamedTuple):
    """What the runtime needs to know of a model.

    Attributes:
        names: of its self-attentions, in the order that they run.
        parameters: how many its blocks have.
        unplanned: what to tell a user whose layer runs outside any pass.
    """

    names: list[str]
    heads: int
    head_dim: int
    parameters: int
    unplanned: str


class Workload(NamedTuple):
    """With a group, `device` is its weakest card. `halves` says that two teams divide the batch."""

    shape: Shape
    device: Device
    costs: Costs
    dtype: torch.dtype
    halves: bool

    @classmethod
    def of(cls, call: Call, model: Model, config: Config, group: "Group | None") -> "Workload":
        latents, layers = call.latents, len(model.names)
        dtype, kind = call.dtype or latents.dtype, latents.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
        halves = bool(group and group.splits_guidance) and not torch.is_grad_enabled()
        halves = halves and len(latents) % 2 == 0
        widths = layers, model.heads, model.head_dim, model.parameters / layers
        sizes = len(latents) // (1 + halves), math.prod(call.grid), call.text, dtype.itemsize
        shape, backend = Shape(*widths, *sizes), REFERENCE
        if not is_dense(config):
            backend = resolve(
                BACKENDS[config.backend],
                latents.device,
                dtype,
                model.head_dim,
                config.dispatch == "auto",
            )
        device, ranks = Device(backend, *capacity(latents.device)), 1
        if group is not None:
            device, ranks = group.weakest(device, latents.device), len(group.teams(halves)[0])
        estimate = costs.estimate(shape, device, ranks, call.dense_backend)
        return cls(shape, device, estimate, dtype, halves)

    def reuses(self, config: Config) -> bool:
        """Whether results of earlier steps are used, where a request allows it."""
        by_default = config.dispatch == "auto" and config.mass is None and not is_dense(config)
        by_default = by_default and self.shape.tokens >= costs.SHORTEST
        return by_default if config.reuse is None else config.reuse

    def with_cache(
        self,
        setup: Setup,
        branches: int,
        share: "Share | None",
        taken: Taken,
        others: Iterable[Storage],
    ) -> Setup:
        """`setup`, with a cache for the guidance `branches` that a rank runs one after another.

        It gets what is `taken` and the request's `others` leave. `share` is the
        busiest rank's, if there is a group.
        """
        shape, rules = self.shape, setup.rules
        tokens, heads, far, far_cost, exchange = share or (shape.tokens, shape.heads, 0, 0.0, 0.0)
        shares = rules.sharing and branches > 1
        costs = setup.costs._replace(other=self.costs.other + exchange + far * far_cost)
        far, sparse = far * setup.reuses, not training.obstacle(setup.config, self.costs)
        rows = shape.batch * heads * tokens
        selection = shape.selection_bytes(heads, tokens) + 4 * rows * setup.by_content
        sizes = shape.head_dim, shape.itemsize, selection
        anchors = (sparse and rules.anchors and setup.reuses) * (1 if shares else branches)
        lends = sparse and shares
        needs = Needs(rows, *sizes, anchors, branches, far, lends)
        room = room_for(setup.config, self.device, shape, taken)
        for other in others:
            room = Room(room.device - other.used.device, room.host - other.used.host)
        storage = plan_storage(needs, shape.layers, room)
        return setup._replace(
            costs=costs, storage=storage, shares=shares, far_cost=far_cost, exchange_cost=exchange
        )
