"""The size of a model call, and the costs that follow from it."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from foveate.devices import architecture_of, capacity
from foveate.ops.backends import AUTO, BACKENDS, REFERENCE, Use, resolve
from foveate.policy import costs
from foveate.policy.config import Config, is_dense
from foveate.policy.costs import Costs
from foveate.policy.shapes import CallShape, Device
from foveate.policy.timings import NamedTimings
from foveate.runtime.call import ModelCall

if TYPE_CHECKING:
    from foveate.distributed.group import Group


class ModelShape(NamedTuple):
    """`names` are those of a model's self-attentions, in the order that they run.

    `parameters` counts the weights of its blocks.
    """

    names: list[str]
    heads: int
    head_dim: int
    parameters: int


class Workload(NamedTuple):
    """With a group, `device` is its weakest GPU. `halves` says that two teams divide the batch.

    `timings` are those by which it was costed, if the user gave any.
    """

    shape: CallShape
    device: Device
    costs: Costs
    dtype: torch.dtype
    halves: bool
    timings: NamedTimings | None = None

    @classmethod
    def of(
        cls,
        call: ModelCall,
        model: ModelShape,
        config: Config,
        group: "Group | None",
        timings: NamedTimings | None,
    ) -> "Workload":
        x, layers, gradients = call.hidden_states, len(model.names), torch.is_grad_enabled()
        dtype, kind = call.dtype or x.dtype, x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
        halves = bool(group and group.splits_guidance) and not gradients and len(x) % 2 == 0
        widths = layers, model.heads, model.head_dim, model.parameters / layers
        shape = CallShape(*widths, len(x) // (1 + halves), call.tokens, call.text, dtype.itemsize)
        backend, decides = REFERENCE, config.dispatch == "auto"
        if not is_dense(config):
            use = Use.BACKWARD if call.trains else Use.GENERATION if decides else Use.FORWARD
            named = BACKENDS[config.backend]
            # A video that is too short to gain runs no kernel, so none is compiled for a check.
            if not (decides and call.tokens < costs.SHORTEST and named is AUTO):
                only_output = group is None and not (call.trains or gradients)
                backend = resolve(named, x.device, dtype, model.head_dim, decides, use, only_output)
            if group is not None and not backend.selects_single_keys:
                raise ValueError(f"backend={backend.name!r} cannot divide attention among ranks")
        device, ranks = Device(backend, *capacity(x.device), architecture_of(x.device)), 1
        if group is not None:
            device, ranks = group.weakest(device, x.device), len(group.teams(halves)[0])
            timings = group.first_timings(timings, x.device)
        if timings is not None and device.flops is not None:
            device = device._replace(flops=timings.timings.dense_flops, timings=timings.timings)
        estimate = costs.estimate(shape, device, ranks, call.dense_kernel, call.trains)
        return cls(shape, device, estimate, dtype, halves, timings)
