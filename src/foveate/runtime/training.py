"""Plans a pass that is no denoising step: in training, in validation, or under a fixed dispatch."""

import functools
import warnings

from foveate.cache import stash
from foveate.policy import training
from foveate.policy.plans import all_dense
from foveate.policy.reasons import Reason
from foveate.runtime.call import ModelCall
from foveate.runtime.context import ForwardContext, Observer
from foveate.runtime.model import AttachedModel
from foveate.runtime.training_layers import TrainingContext
from foveate.runtime.workload import Workload

_PASSES_WITHOUT_STEP = 256


def training_context(
    model: AttachedModel, call: ModelCall, work: Workload, teaches: bool, dense: bool
) -> ForwardContext:
    """`teaches` says that the predictors and profiles may learn from the pass."""
    config, learner, shape = model.config, model.learner, work.shape
    if dense:
        plan = all_dense(shape.layers, Reason.DENSE_AS_ASKED, learner.stretch)
    else:
        plan = training.plan_pass(config, work.costs, learner.learnt, shape.heads)
        plan = training.tapered(plan, int(learner.state["steps"]), config.taper)
    teaches = teaches and not dense and training.obstacle(config, work.costs) is None
    observers = _observers(model) if teaches else []
    fields = model.context_fields(
        config, plan, call, work, generating=False, halved=work.halves, observers=observers
    )
    if not call.trains:
        return ForwardContext(**fields)
    size = shape.selection_bytes(shape.heads, shape.tokens) * shape.layers
    stashes = stash.chain(shape.layers, offload=size > stash.OFFLOAD_BYTES)
    return TrainingContext(**fields, stashes=stashes)


def _observers(model: AttachedModel) -> list[Observer]:
    learner = model.learner
    model.training_passes += learner.learns or model.config.dispatch == "auto"
    if model.training_passes == _PASSES_WITHOUT_STEP and not learner.state["steps"]:
        message = "Foveate stays dense until handle.step() follows each optimiser step"
        warnings.warn(message, stacklevel=2)
    sample = learner.begin_sample()
    return [] if sample is None else [functools.partial(learner.observe, sample)]
