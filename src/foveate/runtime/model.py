"""What lasts for as long as Foveate is attached to a model, and how a pass of it is laid out."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from foveate.ops.backends import BACKENDS
from foveate.ops.selector import Selector
from foveate.policy.config import Config, allowed_error, is_dense
from foveate.policy.importance import Importance
from foveate.policy.layer_history import LayerHistory
from foveate.policy.plans import StepPlan
from foveate.policy.priors import Digest, Prior
from foveate.policy.setup import Rules
from foveate.policy.storage import ResidentBytes
from foveate.policy.timings import NamedTimings, Timings
from foveate.predictors.learner import Learner
from foveate.runtime.call import ModelCall
from foveate.runtime.context import Dense, Observer
from foveate.runtime.operators import Layer
from foveate.runtime.passes import Passes
from foveate.runtime.sequence import TokenSequence
from foveate.runtime.stats import Stats
from foveate.runtime.workload import ModelShape, Workload

if TYPE_CHECKING:
    from foveate.distributed.group import Group


@dataclass(frozen=True)
class ModelInfo:
    """What an integration tells the runtime of a model.

    Attributes:
        unplanned: what to tell a user whose layer runs outside any pass.
        digest: gives one of the weights, for a calibration and for the ranks of a group.
        fingerprint: gives a value that changes when the weights do, however they are written.
        importance: gives that of its layers, if the host can read their weights.
    """

    shape: ModelShape
    unplanned: str
    digest: Callable[[], Digest] = Digest
    fingerprint: Callable[[], Hashable] = lambda: None
    importance: Callable[[], Importance] | None = None


class MeasuredStep(NamedTuple):
    """A computed step, for a calibration.

    Attributes:
        earlier_steps: how many its model had computed before.
        sigmas: its own, and those of all later steps.
        calls: of the model in it.
    """

    model: ModelInfo
    earlier_steps: int
    sigmas: tuple[float, ...]
    calls: int
    ran: StepPlan
    history: LayerHistory


class Variant(NamedTuple):
    """What may vary beyond the settings: for benchmarks, reports and calibrations.

    Attributes:
        selector: chooses the keys where there are no predictors.
        observer: is shown the q, k and v of every layer that runs.
        prior: a calibration's measurements.
        recorder: is shown each step that has been measured.
        forced_steps: as in `Setup`.
        dense: replaces the user's dense attention.
        on_denoised: is shown a sample of the denoised latents after the last step.
        replan: gives the plan to follow, from the policy's and the count of earlier steps.
    """

    rules: Rules = Rules()
    selector: Selector | None = None
    observer: Observer | None = None
    prior: Prior | None = None
    recorder: Callable[[MeasuredStep], None] | None = None
    replan: Callable[[StepPlan, int], StepPlan] | None = None
    on_denoised: Callable[[Tensor], None] | None = None
    forced_steps: frozenset[int] | None = None
    dense: Dense | None = None


class AttachedModel:
    """One transformer's settings, layers and trained state. A generation's state is in its request.

    Attributes:
        resident: gives the bytes of the models that share the GPU with its cache.
        stats: shared by the transformers of one pipeline.
        is_exact: every call is plain dense attention, so the layers need no plan.
        validating: passes attend as in training, and teach nothing.
        training_passes: how many have waited for `Handle.step`.
    """

    def __init__(
        self,
        config: Config,
        variant: Variant,
        info: ModelInfo,
        resident: Callable[[], ResidentBytes],
        stats: Stats,
        group: "Group | None",
    ) -> None:
        self.config, self.variant, self.info, self.shape = config, variant, info, info.shape
        self.resident, self.stats, self.group = resident, stats, group
        self.check_prior(variant.prior)
        self._timings = None
        if config.costs is not None and (group is None or group.everyone.rank == 0):
            self._timings = NamedTimings(Path(config.costs).name, Timings.load(Path(config.costs)))
        self.learner = Learner(config, *self.shape[:3], variant.selector)
        self.is_exact = is_dense(config) and not (config.reuse or group or variant.observer)
        self.passes, self.validating, self.training_passes = Passes(info.unplanned), False, 0
        self.layers: dict[int, Layer] = {}
        self._digested: tuple[object, Digest] | None = None

    def check_prior(self, prior: Prior | None) -> None:
        shape = len(self.shape.names), self.shape.heads
        if prior is not None and (calibrated := prior.steps[0].head_mse.shape) != shape:
            raise ValueError(
                "the calibration is for a model with {} blocks of {} heads, and this one has {} of "
                "{}".format(*calibrated, *shape)
            )

    def add_layer(self, index: int, dense: Dense) -> Layer:
        """`dense` is the attention that the user chose for the self-attention `index`."""
        dense = self.variant.dense or dense
        self.layers[index] = Layer(self.passes, index, dense, self.is_exact, self.group is not None)
        return self.layers[index]

    def workload(self, call: ModelCall, config: Config) -> Workload:
        return Workload.of(call, self.shape, config, self.group, self._timings)

    def _digest(self, call: ModelCall) -> Digest:
        """It is taken again when the weights change, but not after every step of training."""
        weights = "in training" if call.trains else call.weights
        if self._digested is None or self._digested[0] != weights:
            self._digested = weights, self.info.digest()
        return self._digested[1]

    def context_fields(
        self,
        config: Config,
        plan: StepPlan,
        call: ModelCall,
        work: Workload,
        *,
        generating: bool,
        halved: bool,
        observers: Sequence[Observer] = (),
    ) -> dict[str, Any]:
        """Those of any `ForwardContext`. With a group, the ranks agree on the pass here."""
        device, division = call.hidden_states.device, None
        selectors = self.learner.selectors(device, generating)
        # `AUTO` chooses among Foveate's own kernels again for each use, and never takes another's.
        resolved = work.device.backend
        backend = BACKENDS[config.backend] if resolved.selects_single_keys else resolved
        if backend is not BACKENDS[self.config.backend]:
            selectors = [each._replace(backend=backend) for each in selectors]
        if plan.by_content and config.tail:
            selectors = [each.weighted_if_untrained() for each in selectors]
        if self.group is not None:
            shared = dataclasses.replace(config, cluster=None, costs=None)  # which differ by node
            steps, validating = int(self.learner.state["steps"]), self.validating
            job = f"{shared}, {work.dtype}, {validating=}, {call.trains=}, {halved=}, {steps=}"
            self.group.check_job(job, call.inputs, self._digest(call), device)
            division = self.group.divide(
                work.shape, call.grid, plan, selectors, halved, call.trains, call.inputs, device
            )
        tokens = call.grid, call.video_start, call.text_mask
        return {
            "plan": plan,
            "sequence": TokenSequence(*tokens, plan.stretch, division),
            "selectors": selectors,
            "tail": config.tail,
            "mass": None if self.learner.learns else config.mass,
            "observers": [*filter(None, [self.variant.observer]), *observers],
        }


def facts_of(config: Config, call: ModelCall, work: Workload) -> dict[str, object]:
    """What the texts of `Reason` may say of a call."""
    return {
        "tokens": call.tokens,
        "break_even": work.costs.break_even,
        "allowed_error": allowed_error(config),
        "other_cache": call.other_cache,
    }
