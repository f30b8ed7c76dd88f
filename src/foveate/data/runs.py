"""A run's folder: the recipe that made a model, and where its parts lie."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from foveate import ranks
from foveate.data import parts
from foveate.data.clips import Bucket, Data, Frames
from foveate.data.codec import Codec
from foveate.data.encoders import Builtin, Encoder, Pretrained
from foveate.files import read_json, write_json
from foveate.pipelines import has_spec, spec_for
from foveate.pipelines.sources import find_pipeline
from foveate.pipelines.spec import SLOTS
from foveate.policy.config import Config
from foveate.progress import say
from foveate.runtime import stored
from foveate.schema import Count, Positive, Section, Whole

RECIPE = "run.json"
CLIPS = "clips.json"
TRANSFORMER = "transformer"
LORA = "pytorch_lora_weights.safetensors"
CODEC = "codec.safetensors"
CHECKPOINTS = "checkpoints"
CACHE = "cache"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
SAMPLES = "samples"
COMPARISON = "compare"
TRAINED = {"full": TRANSFORMER, "lora": LORA, "predictors": stored.NAME}
"""The part that each kind of tuning leaves."""

_FORMAT = "foveate-run", 1


class Short(Section):
    """Optional first steps on short windows with dense attention, which learn scenes cheaply."""

    steps: Whole = 0
    frames: Frames = 1
    batch: Count = 8


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 32
    alpha: Positive | None = None
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None


class Sampling(Section):
    """How the model is meant to be sampled. A field that is None has the model's default."""

    frames: Frames | None = None
    height: Count | None = None
    width: Count | None = None
    steps: Count | None = None
    guidance: Annotated[float, Field(ge=1)] | None = None
    guidance_2: Annotated[float, Field(ge=1)] | None = None
    scheduler: str | None = None
    shift: Positive | None = None
    pipeline: str | None = None
    arguments: tuple[str, ...] = ()
    videos: Annotated[int, Field(ge=1, le=1000)] = 1

    def request_fields(self) -> dict[str, Any]:
        """The fields of a request that it sets."""
        fields = {"frames", "height", "width", "steps", "guidance", "guidance_2"}
        return self.model_dump(include=fields, exclude_none=True)

    def follows_spec(self, pipeline: str | None) -> bool:
        """Whether the pipeline is run by its `PipelineSpec`, and not loaded whole by diffusers."""
        return has_spec(pipeline) and not (self.pipeline or self.arguments)


class Log(Section):
    every: Count = 20
    validate_every: Whole = 500
    sample_every: Whole = 1000
    prompts: tuple[str, ...] = ()
    checkpoint_every: Whole = 0
    checkpoint_seconds: Positive = 300
    checkpoints_kept: Count = 2


class Settings(Section):
    """A training config. The manual describes each key."""

    model: str
    encoders: str | None = None
    tune: Literal["full", "lora", "predictors"] = "full"
    distil: bool = False
    transformer: Literal[1, 2] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    steps: Count
    batch: Count = 1
    accumulate: Count = 1
    context: Count = 1
    learning_rate: Annotated[float, Field(ge=0)]
    warm_up_steps: Whole = 50
    decay_steps: Whole = 0
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    max_grad_norm: Positive = 1.0
    shift: Positive
    spread: Positive
    uncaptioned: Annotated[float, Field(ge=0, le=1)] = 0.1
    checkpointing: bool
    compile: bool = True
    fp8: bool = False
    offload: Literal["none", "activations", "all"] = "none"
    timeout: Positive = ranks.TIMEOUT
    attention: Config
    data: Data
    short: Short = Short()
    lora: Lora = Lora()
    sampling: Sampling = Sampling()
    log: Log = Log()

    @property
    def moves_weights(self) -> bool:
        """Whether frozen layers are cast, or copied to the GPU, each time that they run."""
        return self.fp8 or self.offload == "all"

    def replica(self) -> tuple[int, int]:
        """This rank's data-parallel index, and the number of data-parallel replicas."""
        return ranks.rank() // self.context, ranks.count() // self.context


class Recipe(Section):
    """Everything that a run's weights depend on, its clips aside.

    Attributes:
        base: the run, folder or hub id whose transformer it began with. None from scratch.
        pipeline: the folder or hub id with its VAE and text encoder. None for the built-in ones.
        video: the most common bucket, which is the default size of a generated video. None
            for a pipeline that is loaded whole, which has defaults of its own.
        base_digest: of the base's weights, if the run needs them and they are in a folder.
    """

    settings: Settings
    base: str | None
    pipeline: str | None
    video: Bucket | None
    prompts: tuple[str, ...]
    base_digest: str | None = None

    def save(self, run: Path) -> None:
        write_json(run / RECIPE, *_FORMAT, self.model_dump(mode="json"))

    @classmethod
    def load(cls, run: Path) -> Self:
        stored = read_json(run / RECIPE, *_FORMAT)
        try:
            return cls.parse(stored)
        except ValueError as error:
            raise ValueError(f"{run / RECIPE} cannot be used: {error}") from None


class Model(NamedTuple):
    """Where a trained model's parts are: in a run, a diffusers folder or the hub.

    `weights` has the transformer, and `pipeline` is as in `Recipe`.
    """

    name: str
    weights: str
    pipeline: str | None
    recipe: Recipe | None = None

    def place(self, transformer: int) -> tuple[str, str]:
        """The model and the subfolder that hold the first or the second transformer."""
        if self.recipe is None or self.weights == self.pipeline:
            return self.weights, SLOTS[transformer - 1]
        if transformer == self.recipe.settings.transformer:
            return self.weights, TRANSFORMER
        return str(self.pipeline), SLOTS[transformer - 1]

    @property
    def sampling(self) -> Sampling:
        return self.recipe.settings.sampling if self.recipe else Sampling()

    @property
    def lora(self) -> Path | None:
        has_one = self.recipe is not None and self.recipe.settings.tune == "lora"
        return Path(self.name) / LORA if has_one else None


def identity_of(model: str, subfolder: str) -> str | None:
    """A digest that tells a transformer's weights from others. It is None for a hub id."""
    return parts.identity(Path(model, subfolder).glob("*.safetensors"))


def verify(model: Model) -> None:
    """Raise if a run lacks a part or has a damaged one, and say if its base has changed."""
    if (recipe := model.recipe) is None:
        return
    parts.check(Path(model.name))
    place = model.place(recipe.settings.transformer)
    if (
        recipe.base_digest
        and recipe.settings.tune != "full"
        and recipe.base_digest != identity_of(*place)
    ):
        say(f"{place[0]} has changed since {model.name} was trained on it")


def encoder_of(pipeline: str | None, run: Path, image: bool = False) -> Encoder:
    spec_for(pipeline, image)
    return Builtin(Codec.load(run / CODEC)) if pipeline is None else Pretrained(pipeline, image)


def is_run(name: str | Path) -> bool:
    return (Path(name) / RECIPE).is_file()


def find_model(name: str) -> Model:
    """`name` is a run, a diffusers folder or a hub id. No weights are read."""
    if is_run(name):
        return _finished_run(Path(name).resolve())
    name = find_pipeline(name)[0]
    return Model(name, name, name)


def _finished_run(run: Path) -> Model:
    recipe = Recipe.load(run)
    tune = recipe.settings.tune
    if not (run / TRAINED[tune]).exists():
        raise FileNotFoundError(f"{run} has not finished training; repeat its train command")
    weights = str(run) if tune == "full" or recipe.base is None else recipe.base
    for needed in (weights, recipe.pipeline):
        if needed is not None and Path(needed).is_absolute() and not Path(needed).exists():
            raise FileNotFoundError(
                f"{run} needs {needed}, which is gone; repeat its train command with the new place "
                "as --model"
            )
    return Model(str(run), weights, recipe.pipeline, recipe)
