"""The video benchmark in ComfyUI: the node beside EasyCache and Sol, on a Wan from diffusers."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from foveate.bench.comfyui import host
from foveate.bench.methods import EASYCACHE, EASYCACHE_AND_SOL, FOVEATE, SOL, Method
from foveate.bench.other_attention import sol
from foveate.bench.videos import Bench, Made
from foveate.devices import best_device
from foveate.generate.subjects import Case, Decode, Subject
from foveate.integrations.comfyui.neighbours import OVERRIDE
from foveate.integrations.comfyui.nodes import Foveate
from foveate.integrations.comfyui.sampling import KEY
from foveate.policy.config import PRESETS, Config

Patch = Callable[[Any], Any]
"""A node, from MODEL to MODEL."""

# A threshold, and the share of the steps before the first skip. The node's default is (0.2, 0.15).
_EASYCACHE = (0.05, 0.15), (0.1, 0.15), (0.2, 0.15), (0.2, 0.3), (0.4, 0.3), (0.4, 0.5)
# A tau, and the share of the steps that are dense. The node's default is (1.3, 0.2).
_SOL = (1.3, 0.2), (0.3, 0.2), (1.3, 0.5), (1.3, 0.7)
_STACKED = ((0.2, 0.15), (1.3, 0.2)), ((0.1, 0.15), (1.3, 0.5)), ((0.2, 0.3), (1.3, 0.7))


@dataclass
class Workflow:
    """`model` is what the sampler is given: `plain`, or that with a method's nodes."""

    plain: Any
    model: Any


def _easycache(threshold: float, start: float, model: Any) -> Any:
    from comfy_extras.nodes_easycache import EasyCacheNode

    return EasyCacheNode.execute(model, threshold, start, 0.95, False).result[0]


def _sol(tau: float, start: float, model: Any) -> Any:
    """Apply Sol as the Model Sparse Attention node of ComfyUI's later releases does."""
    first_sigma = model.get_model_object("model_sampling").percent_to_sigma(start)
    sigma_of = functools.lru_cache(1)(lambda sigmas: float(sigmas[0]))  # one wait in a step

    def attend(dense: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
        if q.shape != k.shape or sigma_of(options["transformer_options"]["sigmas"]) > first_sigma:
            return dense(q, k, v, heads, **options)
        by_head = [x.unflatten(2, (heads, -1)) for x in (q, k, v)]
        return sol(tau, by_head[0], by_head[1], by_head[2]).flatten(2)

    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = attend
    return model


def _foveate(tolerance: str, model: Any) -> Any:
    return Foveate().patch(model, tolerance)[0]


def _method(name: str, setting: str, *patches: Patch) -> Method:
    @contextmanager
    def enabled(workflow: Workflow) -> Iterator[None]:
        workflow.model = functools.reduce(lambda x, patch: patch(x), patches, workflow.plain)
        yield

    return Method(name, setting, enabled)


def all_methods() -> list[Method]:
    caches = {each: functools.partial(_easycache, *each) for each in _EASYCACHE}
    sols = {each: functools.partial(_sol, *each) for each in _SOL}
    named = "{:g} from {:.0%}".format
    return [
        *(_method(FOVEATE, preset, functools.partial(_foveate, preset)) for preset in PRESETS),
        *(_method(EASYCACHE, named(*each), patch) for each, patch in caches.items()),
        *(_method(SOL, named(*each), patch) for each, patch in sols.items()),
        *(
            _method(EASYCACHE_AND_SOL, f"{named(*a)}, {named(*b)}", caches[a], sols[b])
            for a, b in _STACKED
        ),
    ]


def subject_of(pipeline: Any, requests: Mapping[str, Mapping[str, Any]], decode: Decode) -> Subject:
    """A `WanPipeline` and its embedded prompts in ComfyUI, sampled by Euler at its shift."""
    if type(pipeline).__name__ != "WanPipeline":
        raise ValueError(f"--comfyui takes a WanPipeline, not {type(pipeline).__name__}")
    scheduler = pipeline.scheduler.config
    model = host.wan_from(pipeline.transformer, scheduler.get("flow_shift") or scheduler.shift)
    workflow = Workflow(model, model)

    def case(label: str, request: Mapping[str, Any]) -> Case:
        frames, height, width = (request[side] for side in ("num_frames", "height", "width"))
        empty = torch.zeros(1, 16, (frames + 3) // 4, height // 8, width // 8)
        prompts: Any = [[[request[f"{side}prompt_embeds"], {}]] for side in ("", "negative_")]
        seed, cfg = request["generator"].initial_seed(), request["guidance_scale"]

        def denoise(steps: int | None) -> Tensor:
            steps = steps or request["num_inference_steps"]
            latents = host.sample(workflow.model, prompts, empty, seed, steps, cfg)
            return model.model.process_latent_in(latents)[0]  # as diffusers' pipeline gives them

        about = {"label": label, "frames": frames, "height": height, "width": width}
        run_alone = functools.partial(denoise, None)
        return Case(about, denoise, lambda latents: decode(latents.to(best_device())), run_alone)

    def accelerated(*_: object) -> Any:
        raise TypeError("in ComfyUI, Foveate is applied by its node")

    cases = [case(str(label), request) for label, request in requests.items()]
    return Subject(workflow, cases, accelerated, Config(), 16)


class ComfyBench(Bench):
    """Nothing is compiled, and dense attention is ComfyUI's own choice."""

    def __init__(self, subject: Subject, compiles: bool) -> None:
        self.pipeline, self.device, self.blocks_run = subject.pipeline, best_device(), 0
        self._warm: list[object] = []
        for block in self.pipeline.plain.model.diffusion_model.blocks:
            block.forward = self._counted(block.forward)

    def warm_up(self, case: Case, method: Method | None) -> None:
        """Make a whole video, so that every kernel has run before anything is timed."""
        if (name := method and method.name) not in self._warm:
            self._warm.append(name)
            self.make(case, method, None if name == FOVEATE else 4)

    def make(self, case: Case, method: Method | None, steps: int | None = None) -> Made:
        self.pipeline.model = self.pipeline.plain
        made = super().make(case, method, steps)
        if (accelerator := self.pipeline.model.get_attachment(KEY)) is not None:
            made.figures["request"] = asdict(accelerator.reports[-1])
        return made
