"""diffusers' video transformers, each by how it differs from the defaults of `ModelSpec`."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from foveate.integrations import dividing
from foveate.integrations.dividing import Cut, Divide
from foveate.integrations.spec import TIMESTEPS, Arguments, ModelSpec, self_attentions
from foveate.ops.order import Grid


@dataclass(frozen=True, kw_only=True)
class KnownModel(ModelSpec):
    """One class of diffusers.

    Attributes:
        pads_both_sides: its mask is square, but only hides padding, whose outputs are never read.
        unbatched: its attention takes one sample at a time.
        divide: leaves a rank its own tokens. Without it, the model's `_cp_plan` is followed.
        cuts: what that plan lacks or has wrong.
        indivisible: why this model cannot be divided among ranks, if so.
    """

    name: str
    pads_both_sides: bool = False
    unbatched: bool = False
    divide: Divide | None = None
    cuts: tuple[Cut, ...] = ()
    indivisible: Callable[[ModelMixin], str | None] = lambda _: None

    @property
    def model_class(self) -> type[ModelMixin]:
        return getattr(diffusers, self.name)

    def blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        return {name: model.get_submodule(name) for name in self_attentions(model, self)}


def _rasters(positions: Tensor) -> list[tuple[Grid, int]]:
    """The videos among tokens at `positions` `[tokens, 3]`, each with its first token's number.

    A video is a run of frames that have the same places, at rising times.
    """
    positions = positions.cpu()
    sizes = positions[:, 0].unique_consecutive(return_counts=True)[1].tolist()
    frames, starts = positions.split(sizes), [0, *itertools.accumulate(sizes)]
    firsts = [0] + [
        number
        for number, (before, frame) in enumerate(itertools.pairwise(frames), 1)
        if frame[0, 0] < before[0, 0] or not torch.equal(before[:, 1:], frame[:, 1:])
    ]
    found = []
    for first, end in itertools.pairwise([*firsts, len(frames)]):
        columns = len(frames[first][:, 2].unique())
        found.append(((end - first, sizes[first] // columns, columns), starts[first]))
    return found


def _ltx_video(given: Arguments) -> tuple[Grid, int]:
    """The video that is being made, and the count of tokens before it.

    Conditions and memory frames may lie on either side. They are given less noise, or are shorter.
    """
    if given.get("video_coords") is None:
        return (given["num_frames"], given["height"], given["width"]), 0
    coordinates = given["video_coords"][0]  # LTX-2 gives each token's start and end
    found = _rasters(coordinates.reshape(3, coordinates.shape[1], -1)[..., 0].T)
    if len(found) == 1:
        return found[0]
    timesteps = given["timestep"][0].flatten().cpu().expand(coordinates.shape[1])
    noisiest = timesteps == timesteps.max()
    return max(found, key=lambda x: int(noisiest[x[1] : x[1] + math.prod(x[0])].sum()))


def _minimax_video(given: Arguments) -> tuple[Grid, int]:
    """The video that is being made comes after its keyframes and references."""
    end = int(given["video_indices"][-1]) + 1
    return _rasters(given["position_ids"][:end])[-1]


def _minimax_noise(_: nn.Module, given: Arguments) -> float:
    return 1 - float(given["timestep"][given["timestep_indices"][given["video_indices"][-1]]])


def _cosmos_noise(model: ModelMixin, given: Arguments) -> float:
    """The first Cosmos, which learns its positions, is given a quarter of the log of sigma."""
    timestep = given["timestep"].max().float()
    return float((4 * timestep).sigmoid() if model.config.extra_pos_embed_type else timestep)


def _framepack_history(_: nn.Module, given: Arguments) -> int:
    patches = {"clean": (1, 2, 2), "history_2x": (2, 4, 4), "history_4x": (4, 8, 8)}
    return sum(
        math.prod(math.ceil(side / size) for side, size in zip(x.shape[2:], patch, strict=True))
        for name, patch in patches.items()
        if (x := given.get(f"latents_{name}")) is not None
    )


_TOKENS_TIMESTEPS = Cut("", "timestep", 1)
_WITH_AUDIO = "timestep", "audio_hidden_states"

WAN = KnownModel(name="WanTransformer3DModel", divide=dividing.wan)
COGVIDEOX = KnownModel(
    name="CogVideoXTransformer3DModel", grid="btchw", video="last", divide=dividing.cogvideox
)
HUNYUAN = KnownModel(
    name="HunyuanVideoTransformer3DModel",
    video="first",
    divide=dividing.hunyuan,
    indivisible=lambda model: (
        "HunyuanVideo's token_replace conditioning"
        if model.config.image_condition_type == "token_replace"
        else None
    ),
)
_ALL = (
    WAN,
    COGVIDEOX,
    HUNYUAN,
    KnownModel(name="AllegroTransformer3DModel"),
    KnownModel(name="AnyFlowTransformer3DModel", grid="btchw", moving=("timestep", "r_timestep")),
    KnownModel(name="ChronoEditTransformer3DModel"),
    KnownModel(name="ConsisIDTransformer3DModel", grid="btchw", video="last"),
    KnownModel(
        name="CosmosTransformer3DModel",
        noise=_cosmos_noise,
        moving=("timestep", "block_controlnet_hidden_states"),
    ),
    KnownModel(name="EasyAnimateTransformer3DModel", video="last"),
    KnownModel(
        name="HeliosTransformer3DModel",
        video="last",
        indivisible=lambda m: "Helios' is_amplify_history" if m.config.is_amplify_history else None,
    ),
    KnownModel(
        name="HunyuanVideo15Transformer3DModel",
        video="first",
        moving=("timestep", "timestep_r"),
        pads_both_sides=True,
    ),
    KnownModel(name="HunyuanVideoFramepackTransformer3DModel", video=_framepack_history),
    KnownModel(name="Kandinsky5Transformer3DModel", grid="bthwc"),
    KnownModel(name="Kandinsky6Transformer3DModel", grid="bthwc", moving=_WITH_AUDIO),
    KnownModel(name="KandinskyS2VTransformer3DModel", grid="bthwc", video="last"),
    KnownModel(
        name="LTX2VideoTransformer3DModel",
        grid=lambda _, given: _ltx_video(given)[0],
        video=lambda _, given: _ltx_video(given)[1],
        moving=(*_WITH_AUDIO, "audio_timestep", "sigma", "audio_sigma"),
        cuts=(
            _TOKENS_TIMESTEPS,
            Cut("", "video_keyframes_mask", 1),
            Cut("rope", 0, -2),
            Cut("rope", 1, -2),
            Cut("transformer_blocks.*.audio_to_video_attn", "query_rotary_emb", -2),
            Cut("transformer_blocks.*.video_to_audio_attn", "encoder_hidden_states", 1, joins=True),
        ),
    ),
    KnownModel(
        name="LTXVideoTransformer3DModel",
        grid=lambda _, given: _ltx_video(given)[0],
        video=lambda _, given: _ltx_video(given)[1],
        cuts=(_TOKENS_TIMESTEPS,),
    ),
    KnownModel(
        name="MiniMaxH3Transformer3DModel",
        grid=lambda _, given: _minimax_video(given)[0],
        video=lambda _, given: _minimax_video(given)[1],
        noise=_minimax_noise,
        moving=(*_WITH_AUDIO, "timestep_indices"),
    ),
    KnownModel(
        name="MochiTransformer3DModel",
        video="first",
        noise=lambda _, given: 1 - float(given["timestep"].min()) / TIMESTEPS,  # it counts up
        unbatched=True,
    ),
    KnownModel(name="MotifVideoTransformer3DModel", video="first"),
    KnownModel(name="PAN2Transformer3DModel", video="first"),
    KnownModel(name="SkyReelsV2Transformer3DModel"),
    KnownModel(name="WanAnimateTransformer3DModel"),
    KnownModel(
        name="WanVACETransformer3DModel", attentions=("vace_blocks.*.attn1", "blocks.*.attn1")
    ),
)

KNOWN = {each.name: each for each in _ALL}

REFUSED = {
    "AnyFlowFARTransformer3DModel": "its chunks attend causally, through a KV cache",
    "Cosmos3OmniTransformer": "its heads share their keys, which are not the queries' tokens",
    "JoyImageEditPlusTransformer3DModel": "it makes images",
    "JoyImageEditTransformer3DModel": "it makes images",
    "Kandinsky6SRTransformer3DModel": "its attention is block-sparse already",
    "LatteTransformer3DModel": "it attends in space and in time by turns",
    "SanaVideoTransformer3DModel": "its attention is linear",
    "SanaWMLTX2RefinerTransformer3DModel": "its chunks attend causally, through a KV cache",
    "SanaWMTransformer3DModel": "its attention is mostly linear, and causal by chunks",
    "WanAnimate2Transformer3DModel": "it attends through a KV cache, under a block mask",
}
