"""Whether published models fit on common GPUs: random weights of their shapes, under a cap.

Each goes the way of `foveate generate`. Random weights give the policy nothing to go by, so its
plans are replaced by those that fill the cache and then use it.
"""

import copy
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from foveate.bench.timing import memory_cap
from foveate.data.encoders import Pretrained
from foveate.devices import best_device, compute_dtype, synchronized_time
from foveate.generate.additions import Additions
from foveate.generate.requests import Request
from foveate.generate.samplers import Sampler
from foveate.pipelines import memory
from foveate.pipelines.spec import SLOTS
from foveate.policy.config import Config
from foveate.policy.layer_history import PROBE_KEEP
from foveate.policy.plans import Action, StepPlan
from foveate.policy.reasons import Reason
from foveate.runtime.model import Variant

STEPS = "first step", "anchors", "sparse"
_CALLS = 2  # in a guided step
_UMT5 = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


class Published(NamedTuple):
    """How a Wan's configurations differ from diffusers' defaults, and the video that is made."""

    transformer: dict[str, Any]
    vae: dict[str, Any]
    pipeline: dict[str, Any]
    video: dict[str, int]
    text_encoder: dict[str, int] = _UMT5


VAE_5B = {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True, "patch_size": 2}
VAE_5B |= {"z_dim": 48, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_LATENTS_5B = {"in_channels": 48, "out_channels": 48}
MODELS = {
    "Wan 2.1 1.3B": Published(
        {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}, {}, {}, {}
    ),
    "Wan 2.2 TI2V-5B": Published(
        {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, **_LATENTS_5B},
        {**VAE_5B, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
        {"expand_timesteps": True},
        {},
    ),
    "Wan 2.2 A14B": Published({}, {}, {"boundary_ratio": 0.875}, {"height": 720, "width": 1280}),
}
CASES = ("Wan 2.1 1.3B", 8), ("Wan 2.2 TI2V-5B", 24), ("Wan 2.2 A14B", 80), ("Wan 2.2 A14B", 24)
"""A model, and a GPU's GiB."""


def random_model(build: Callable[[], nn.Module], dtype: torch.dtype, pinned: bool = True) -> Any:
    """A model on the host. Weights of one shape share their memory there, and not on the GPU."""
    with init_empty_weights():
        model = build()

    @functools.cache
    def drawn(shape: torch.Size, dtype: torch.dtype, scales: bool) -> torch.Tensor:
        x = torch.randn(shape, dtype=dtype, device=best_device()).mul_(shape[1:].numel() ** -0.5)
        x = x.mul_(0.1).add_(scales) if len(shape) == 1 else x
        return torch.empty_like(x, device="cpu", pin_memory=pinned and x.is_cuda).copy_(x)

    in_full = getattr(model, "_keep_in_fp32_modules", None) or ()
    weights = {}
    for name, x in model.state_dict().items():
        exact = isinstance(model, diffusers.ModelMixin) and {*name.split(".")} & {*in_full}
        shape = torch.Size([x.numel()]) if name.endswith("gamma") else x.shape
        scales = name.endswith(("weight", "gamma"))
        weights[name] = drawn(shape, torch.float32 if exact else dtype, scales).view(x.shape)
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def random_transformer(config: dict[str, Any], pinned: bool = True) -> Any:
    kind = diffusers.WanTransformer3DModel
    return random_model(lambda: kind(**config), compute_dtype(best_device()), pinned)


def random_vae(model: Published) -> Any:
    return random_model(lambda: diffusers.AutoencoderKLWan(**model.vae), torch.float32)


def text_parts(model: Published) -> tuple[Any, Any]:
    """A tokenizer, and a text encoder with random weights."""
    config = transformers.UMT5Config(**model.text_encoder)
    text = random_model(lambda: transformers.UMT5EncoderModel(config), compute_dtype(best_device()))
    text.encoder.embed_tokens.weight = text.shared.weight
    return transformers.ByT5Tokenizer(), text


class _Encoder(Pretrained):
    """An encoder with random weights. It writes only configurations into the `folder`."""

    def __init__(self, folder: Path, model: Published) -> None:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0}
        scheduler = diffusers.UniPCMultistepScheduler(**flow)
        scheduler.save_config(folder / "scheduler")
        index = {"_class_name": "WanPipeline", "scheduler": ["diffusers", type(scheduler).__name__]}
        (folder / "model_index.json").write_text(json.dumps(index | model.pipeline))
        vae = random_vae(model)
        vae.save_config(folder / "vae")
        super().__init__(str(folder))
        parts = *text_parts(model), None, copy.deepcopy(scheduler)
        self._parts[self.spec.TEXT_PARTS] = diffusers.WanPipeline(*parts)
        vars(self)["_vae"] = memory.tile_when_full(vae)


def _filling(plan: StepPlan, step: int) -> StepPlan:
    """After the first step, every layer that has a cache anchors, and then reuses that."""
    if step == 0:
        return plan
    cached = Action.ANCHOR if step == 1 else Action.REUSE
    layers = (
        dataclasses.replace(
            layer,
            action=cached if number < plan.storage.layers else Action.SPARSE,
            keep=(PROBE_KEEP,),
            reason=Reason.ANCHOR,
            error=0.0,
            probes_sparse=False,
            int8=False,
        )
        for number, layer in enumerate(plan.layers)
    )
    return dataclasses.replace(plan, layers=tuple(layers))


class _Stopped(Exception):
    pass


@contextmanager
def measured(row: dict[str, Any], stage: str) -> Iterator[None]:
    """Put the context's seconds and peak memory into `row[stage]`."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    row[stage], start = {}, synchronized_time()
    yield
    row[stage]["seconds"] = synchronized_time() - start
    row[stage]["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None


def _calls(sampler: Sampler, request: Request, count: int) -> list[float]:
    """The seconds of the transformer's first `count` calls, after which the request is stopped."""
    times = [synchronized_time()]

    def called(*_: object) -> None:
        times.append(synchronized_time())
        if len(times) > count:
            raise _Stopped

    with sampler.pipeline.transformer.register_forward_hook(called), suppress(_Stopped):
        sampler.denoise(request, None)
    return torch.tensor(times, dtype=torch.float64).diff().tolist()


def measure(model: Published, gib: float) -> dict[str, Any]:
    """Seconds and peak memory for the prompt, denoising without and with Foveate, and decoding."""
    device, row = best_device(), dict[str, Any]()
    with ExitStack() as stack:
        stack.enter_context(memory_cap(gib))
        encoder = _Encoder(Path(stack.enter_context(tempfile.TemporaryDirectory())), model)
        slots = SLOTS[: 1 + (encoder.spec.boundary is not None)]
        sampler = Sampler(
            {slot: random_transformer(model.transformer) for slot in slots}, encoder, None
        )
        sizes = memory.sizes_of(sampler.pipeline)
        row["offload"] = memory.needed_offload(sizes, memory.capacity(device)[1])
        Additions().equip(sampler.pipeline, compute_dtype(device))
        request = sampler.request(prompt="A dog runs on a beach.", **model.video)

        with measured(row, "prompt"):
            sampler.prepare(request)
        filling = Variant(replan=_filling)
        if device.type == "cuda":  # a small video brings the weights and compiles the kernels
            side = 32 * encoder.latents.in_space
            small: Any = {"frames": 77, "height": side, "width": side}
            with sampler.accelerated(Config(), filling):
                _calls(sampler, dataclasses.replace(request, **small), _CALLS * len(STEPS))
        with measured(row, "diffusers"):
            (seconds,) = _calls(sampler, request, 1)
            if seconds < 5:  # then the first call of a size is noticeably slower
                seconds = _calls(sampler, request, _CALLS)[-1]
            row["diffusers"]["step_seconds"] = _CALLS * seconds
        with measured(row, "foveate"), sampler.accelerated(Config(), filling) as handle:
            steps = torch.tensor(_calls(sampler, request, _CALLS * len(STEPS))).view(-1, _CALLS)
        report = handle.report()
        row["foveate"] |= {"cache": report.cache, "sparse_calls": report.sparse_calls}
        row["foveate"]["step_seconds"] = dict(zip(STEPS, steps.sum(1).tolist(), strict=True))
        with measured(row, "decoding"):
            size = encoder.latents.shape(request.frames, request.height, request.width)
            sampler.decode(torch.randn(size, device=device), request)
        row["decoding"]["tiles"] = encoder.vae.use_tiling
    return row
