"""What training teaches about one transformer's attention: profiles, predictors and stages."""

import functools
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foveate import ranks
from foveate.ops.attention import DEFAULT_KEEP
from foveate.ops.backends import BACKENDS
from foveate.ops.order import STRETCHES
from foveate.ops.placement import Placement
from foveate.ops.selector import GROUPS, Selector
from foveate.ops.state import Triple
from foveate.policy import budget
from foveate.policy.config import Config, allowed_error, forces_sparse, is_dense
from foveate.policy.plans import Learnt
from foveate.policy.reasons import Reason
from foveate.predictors import predictor, profiler
from foveate.predictors.profiler import SHARES, Profile

STEPS_PER_PROFILE = 4, 16  # while some block is in stage 1, and afterwards
_LEAST_PROFILES = 3
_NEW_WEIGHT = 0.1
_RATES = 2e-3, 1e-3  # of the predictors, in stages 1 and 2
_BETAS = 0.9, 0.99
_LEAST_SHARING = 0.9  # a larger group may add a ninth to the squared error
_BETTER_ORDER = 0.7  # of the squared error; a smaller gain is not worth unsettling the model
_ON_DEVICE = ("predictors", "exp_avg", "exp_avg_sq")
# How far below `Config.recall` the average, or one profile, may fall before a block goes dense.
_SLACK, _PLUNGE = 0.05, 0.2


@dataclass
class ProfileSample:
    """What one optimiser step's first pass showed, by block."""

    profiling: bool = False
    fitted: bool = False
    for_predictors: dict[int, Tensor] = field(default_factory=dict)
    profiles: dict[int, Tensor] = field(default_factory=dict)


class Learner:
    """Trains the predictors and keeps the profiles of one model.

    Its `state` changes only in `step` and `load`, and is the same on every rank.
    """

    def __init__(
        self,
        config: Config,
        names: list[str],
        heads: int,
        head_dim: int,
        untrained: Selector | None = None,
    ) -> None:
        """`untrained` chooses the keys where there are no predictors."""
        self.config, self.names = config, names
        self.learns = config.selector == "learned"
        self.share = config.keep or DEFAULT_KEEP
        zeros, blocks = functools.partial(torch.zeros, device="cpu"), len(names)
        self.state = {
            "steps": zeros((), dtype=torch.int64),
            "profiled_at": zeros((), dtype=torch.int64),
            "order": zeros((), dtype=torch.int64),
            "profiles": zeros(blocks, dtype=torch.int64),
            "profile": zeros(blocks, profiler.ROWS, heads, dtype=torch.float32),
        }
        if self.learns:
            shape = (blocks, 2, heads, head_dim, min(config.rank, head_dim))
            self.state |= {
                "updates": zeros((), dtype=torch.int64),
                "ready": zeros(blocks, dtype=torch.bool),
                "collapses": zeros(blocks, dtype=torch.int64),
                **{name: zeros(shape, dtype=torch.float32) for name in _ON_DEVICE},
            }
        self._rates: Tensor
        self.untrained = untrained or Selector(BACKENDS[config.backend])
        self._sample: ProfileSample | None = None
        self._decide()

    def load(self, state: dict[str, Tensor]) -> None:
        self.state = {name: state[name].to(own, copy=True) for name, own in self.state.items()}
        self._sample = None
        self._decide()

    def selectors(self, device: torch.device, generating: bool) -> list[Selector]:
        """Each block's selector. In generation, predictors that are not ready are left out."""
        if not self.learns:
            return [self.untrained] * len(self.names)
        self.state["predictors"] = self.state["predictors"].to(device)
        blocks = zip(self.state["predictors"], self.groups, self.ready, strict=True)
        return [
            Selector(self.untrained.backend, weights if ready or not generating else None, group)
            for weights, group, ready in blocks
        ]

    @property
    def for_generation(self) -> Learnt:
        """`learnt`, for the `selectors` of generation."""
        stretch, budgets, obstacles = self.learnt
        usable = tuple(None if why else each for each, why in zip(budgets, obstacles, strict=True))
        return Learnt(stretch, usable, (None,) * len(usable))

    def _obstacle(self, block: int) -> Reason | None:
        if not self.learns or self.ready[block]:
            return None
        return (
            Reason.RECALL_COLLAPSED
            if self.state["collapses"][block]
            else Reason.PREDICTORS_NOT_READY
        )

    def begin_sample(self) -> ProfileSample | None:
        """What a training pass is to fill in. Only the first pass of a step is learnt from."""
        if self._sample is not None:
            return None
        self._sample = ProfileSample(self._profile_due(), self._fitted())
        return self._sample

    def _fitted(self) -> bool:
        return not self.learns or bool(self.state["updates"])

    def _profile_due(self) -> bool:
        if not self._fitted():
            return False
        period = STEPS_PER_PROFILE[not self.learns or all(self.ready)]
        waited = self.state["steps"] - self.state["profiled_at"]
        return bool(waited >= period or self.state["profiles"].min() < _LEAST_PROFILES)

    def observe(
        self,
        sample: ProfileSample,
        block: int,
        inputs: Triple,
        placement: Placement,
        selector: Selector,
    ) -> None:
        """Add to `sample` what a block's q, k and v show."""
        (q, k, _), turn = inputs, int(self.state["steps"])
        if sample.profiling:
            layouts = [placement.raster_layout(stretch) for stretch in STRETCHES]
            view, tail = placement.view(inputs, selector), self.config.tail
            sample.profiles[block] = profiler.measure(view, layouts, self.share, tail, turn)
        if self.learns:
            if sample.fitted:
                weights = placement.heads.narrow(self.state["predictors"][block], 1)
                found = predictor.gradient(q, k, weights, turn, placement.spread_rows)
            else:
                found = predictor.moments(q, k, turn, placement.spread_rows)
            sample.for_predictors[block] = placement.heads.widen(found, 1)

    def step(self) -> None:
        """Pool what the ranks saw since the last call, and learn from it."""
        sample, self._sample = self._sample or ProfileSample(), None
        due, fitted, state = self._profile_due(), self._fitted(), self.state
        state["steps"] = state["steps"] + 1
        if is_dense(self.config):
            return
        if self.learns:
            like = state["predictors"]
            like = like if fitted else like.new_empty(*like.shape[:-1], like.shape[-2])
            if (mean := self._mean(sample.for_predictors, like)) is not None:
                self._update(mean) if fitted else self._fit(mean)
        if due and (mean := self._mean(sample.profiles, state["profile"])) is not None:
            self._absorb(mean)

    def _mean(self, found: dict[int, Tensor], like: Tensor) -> Tensor | None:
        """The mean over the ranks that saw every block. Others may have had a short video."""
        whole = len(found) == len(self.names)
        if not (count := ranks.tally(whole)[0]):
            return None
        own = torch.zeros_like(like)
        if whole:
            own = torch.stack([found[block].to(like.device) for block in range(len(found))])
        return ranks.total(own) / count

    def _fit(self, moments: Tensor) -> None:
        if moments.isfinite().all():
            like = self.state["predictors"]
            # One rank's, since a decomposition's signs can differ between machines.
            weights = ranks.first(lambda: predictor.fitted(moments, like.shape[-1]))
            self.state |= {"predictors": weights.to(like), "updates": self.state["updates"] + 1}

    def _update(self, gradient: Tensor) -> None:
        """One step of Adam, at each block's rate. Pending passes keep the old tensors."""
        state, count = self.state, int(self.state["updates"])
        gradient = gradient.nan_to_num(0, 0, 0)  # a loss scaler makes some passes overflow
        mean = state["exp_avg"].to(gradient.device).lerp(gradient, 1 - _BETAS[0])
        square = state["exp_avg_sq"].to(gradient.device).lerp(gradient.square(), 1 - _BETAS[1])
        move = mean / (1 - _BETAS[0] ** count) / ((square / (1 - _BETAS[1] ** count)).sqrt() + 1e-8)
        self._rates = self._rates.to(gradient.device)
        state["predictors"] = state["predictors"] - self._rates.view(-1, 1, 1, 1, 1) * move
        state |= {"exp_avg": mean, "exp_avg_sq": square, "updates": state["updates"] + 1}

    def _absorb(self, latest: Tensor) -> None:
        if not latest.isfinite().all():
            return
        state, needed = self.state, self.config.recall
        counts = state["profiles"] + 1
        weight = (1 / counts.float()).clamp(min=_NEW_WEIGHT)[:, None, None]
        average = state["profile"].lerp(latest, weight)
        errors = Profile.of(average).orders.sum((0, 2))
        fixed = not self.learns and forces_sparse(self.config)  # as `foveate.attention` is
        if errors.min() < _BETTER_ORDER * errors[state["order"]] and not fixed:
            # The rest of the profile is of the old order, so the next one replaces it.
            state["order"], counts = errors.argmin(), torch.zeros_like(counts)
        if self.learns:
            usual, now = self._recalls(average), self._recalls(latest)
            fell = state["ready"] & ((usual < needed - _SLACK) | (now < needed - _PLUNGE))
            rose = (usual >= needed) & (counts >= _LEAST_PROFILES)
            state["ready"] = (state["ready"] | rose) & ~fell
            state["collapses"] = state["collapses"] + fell
            average[fell], counts[fell] = latest[fell], 1
            for block in fell.nonzero().flatten().tolist():
                warnings.warn(
                    f"the recall of {self.names[block]} fell to {now[block]:.0%} at step "
                    f"{int(state['steps'])}; it runs dense until its predictors recover",
                    stacklevel=4,
                )
        state |= {"profile": average, "profiles": counts, "profiled_at": state["steps"] - 1}
        self._decide()

    def _recalls(self, packed: Tensor) -> Tensor:
        profile = Profile.of(packed)
        ratios = profile.held.sum(-1) / profile.best.sum(-1).clamp(min=1e-30)
        recalls = [budget.between(SHARES, row, self.share) for row in ratios.tolist()]
        return torch.tensor(recalls, device="cpu")

    def _decide(self) -> None:
        """Derive the plans from the state. None stands for a block that has no profile yet."""
        state, blocks = self.state, len(self.names)
        self.ready: list[bool] = state["ready"].tolist() if self.learns else [False] * blocks
        self._rates = torch.tensor([_RATES[r] for r in self.ready], dtype=torch.float32)
        self.profiles = [
            Profile.of(packed) if packed.any() else None for packed in state["profile"]
        ]
        self.stretch = STRETCHES[int(state["order"])]
        self.recalls: list[float] = self._recalls(state["profile"]).tolist()
        self.groups = [self._group(profile) for profile in self.profiles]
        budgets = tuple(profile and self._budget(profile) for profile in self.profiles)
        self.learnt = Learnt(self.stretch, budgets, tuple(map(self._obstacle, range(blocks))))

    def _group(self, profile: Profile | None) -> int:
        if profile is None or not self.learns:
            return GROUPS[0]
        return GROUPS[int((profile.sharing.mean(-1) >= _LEAST_SHARING).cumprod(0).sum())]

    def _budget(self, profile: Profile) -> budget.Budget:
        config, (norms, *errors) = self.config, profile.squares.tolist()

        def squares(shares: tuple[float, ...]) -> budget.Table:
            return [norms, *budget.resample(SHARES, errors, shares)]

        if config.dispatch == "auto":
            shares = budget.ladder(min(config.keep or budget.LEAST_KEEP, 0.99))
            found = budget.allot(shares, squares(shares), allowed_error(config))
        elif config.mass is None:
            shares = (self.share / 2, *(share for share in SHARES if share > self.share / 2))
            found = budget.divide(shares, squares(shares), self.share)
        else:
            found = budget.Budget((0.0,) * len(norms), None)
        if config.mass is None:
            return found
        needed = (
            budget.between([0, *held, 1], [0, *SHARES, 1], config.mass)
            for held in profile.held.clamp(max=1).cummax(0).values.T.tolist()
        )
        return found._replace(keep=tuple(map(max, found.keep, needed)))
