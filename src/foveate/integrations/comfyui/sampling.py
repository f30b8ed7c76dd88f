"""Makes a run of ComfyUI's sampler one request, within the memory that ComfyUI can spare."""

import dataclasses
import functools
import logging
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from foveate.integrations.comfyui.families import family_of, grid_of, heads_of
from foveate.integrations.comfyui.network import Network
from foveate.integrations.spec import Arguments, ModelSpec, self_attentions
from foveate.policy.config import Config, changed
from foveate.policy.storage import GPU_SHARE, ResidentBytes
from foveate.runtime.handle import Handle
from foveate.runtime.model import ModelInfo, Variant
from foveate.runtime.runner import make_runners
from foveate.runtime.stats import Stats
from foveate.runtime.workload import ModelShape

_HEADROOM = 1.5  # ComfyUI batches conditions while this many times their need is free
_UNPLANNED = "Foveate's attention ran outside ComfyUI's sampler"


def whole_schedule(sigmas: Tensor, table: Tensor) -> list[float] | None:
    """`sigmas`, with the steps that a later sampler will take if they stop short of the video.

    `table` has the model's noise levels, rising, over which schedules are about evenly spread. A
    schedule that ever rises, as in an inversion, gives None.
    """
    if (levels := sigmas.cpu().double().clamp(0, 1)).diff().max() > 0:
        return None
    places = torch.searchsorted(table.cpu().double(), levels[[0, -1]]).tolist()
    stride = max(1, round((places[0] - places[1]) / (len(levels) - 1)))
    rest = table.cpu()[[*range(places[1] - stride, stride // 2, -stride)]]
    return [*levels.tolist(), *rest.tolist()]


def _room(guider: Any, noise: Tensor, shape: tuple[int, int, int]) -> dict[str, float]:
    """The cache's budgets: what ComfyUI's own estimate for sampling leaves of the card.

    `shape` has the counts of layers and of heads, and a head's size.
    """
    from comfy import model_management as memory

    patcher, batch = guider.model_patcher, len(noise)
    device, model = patcher.load_device, patcher.model
    spare = memory.get_total_memory(device) - patcher.model_size() - memory.extra_reserved_memory()
    needs = [_HEADROOM * model.memory_required([n * batch, *noise.shape[1:]]) for n in (2, 1)]
    need = next((each for each in needs if each < spare), needs[-1])
    # A residual in 16 bits and a selection for each of two guidance branches, and a little more.
    tokens = math.prod(grid_of(model.diffusion_model, noise))
    full = 2.2 * batch * tokens * shape[0] * shape[1] * (2 * shape[2] + tokens / 1024)
    room = max(0.0, min(spare - need, GPU_SHARE * spare, full))
    if room:  # idle models make way, so that the video does not depend on what was loaded
        own = [each for each in memory.current_loaded_models if each.currently_used]
        memory.free_memory(need + room, device, own)
        room = max(0.0, min(room, memory.get_free_memory(device) - need))
    host = min(2 * room, memory.get_free_memory(torch.device("cpu")) / 4)
    return {"cache_gib": room / 2**30, "offload_gib": host / 2**30}


@dataclasses.dataclass
class Accelerator:
    """What a node attaches to its MODEL. `report` has a line on the last sampling."""

    config: Config
    variant: Variant
    report: str = "Foveate: this model has not been sampled yet"

    def sample(
        self,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra: Arguments,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Wraps a sampler, which is one request."""
        from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

        if len(sigmas) < 2:
            return executor(guider, sigmas, extra, *args, **kwargs)
        base, noise = guider.model_patcher.model, args[1]
        family = family_of(base.diffusion_model)
        attentions = self_attentions(base.diffusion_model, ModelSpec(attentions=family.attentions))
        heads = heads_of(next(iter(attentions.values())))
        weights = sum(w.numel() for w in base.diffusion_model.parameters())
        config = changed(self.config, **_room(guider, noise, (len(attentions), *heads)))
        described = ModelInfo(ModelShape(list(attentions), *heads, weights), _UNPLANNED)
        runners = make_runners(
            config, self.variant, {"": described}, ResidentBytes, stats := Stats()
        )
        handle = Handle(config, runners, stats, ExitStack())
        network = Network(base, family, runners[""])
        # These options are a copy, which the sampler has made for itself.
        options = extra["model_options"]["transformer_options"]
        add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "foveate", network.run, options)
        with ExitStack() as undo:
            for index, module in enumerate(attentions.values()):
                enter = functools.partial(network.enter, index)
                undo.enter_context(module.register_forward_pre_hook(enter))
            undo.callback(network.leave)
            levels = whole_schedule(sigmas, base.model_sampling.sigmas)
            with handle.request(sigmas=levels, guided=guider.cfg != 1):
                samples = executor(guider, sigmas, extra, *args, **kwargs)
        self.report = f"Foveate: {handle.report().request or 'the model was not called'}"
        logging.info(self.report)
        return samples
