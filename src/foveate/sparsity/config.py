"""The settings of `foveate.apply`."""

from dataclasses import dataclass

from foveate.ops.attention import check_budget, check_flag, check_share
from foveate.ops.backends import check_backend

DISPATCHES = ("auto", "sparse", "dense")


@dataclass(frozen=True, kw_only=True)
class Config:
    """How `foveate.apply` runs a model's self-attention.

    Attributes:
        keep: share of the keys that a query group attends exactly; 1.0 is dense attention. Under
            `dispatch="auto"` it is the least that a head keeps.
        mass: instead of `keep`, the share of attention mass to hold; each head gets its own count.
        tail: estimate the other keys. False drops them.
        selector: how keys are chosen. "pooled" needs no training.
        dispatch: "auto" runs dense in a request's first steps, and wherever sparse is slower or
            errs too much. "sparse" and "dense" force it.
        tolerance: the relative error of a block's attention output that "auto" allows.
        reuse: reuse across denoising steps. This version has none, so True is refused.
        backend: "auto", "reference", "triton" or "hopper".
    """

    keep: float | None = None
    mass: float | None = None
    tail: bool = True
    selector: str = "pooled"
    dispatch: str = "auto"
    tolerance: float = 0.07
    reuse: bool | None = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_budget(self.keep, self.mass)
        check_flag("tail", self.tail)
        check_share("tolerance", self.tolerance)
        check_backend(self.backend)
        if self.selector != "pooled":
            raise ValueError(f"selector must be 'pooled', not {self.selector!r}")
        if self.dispatch not in DISPATCHES:
            raise ValueError(
                f"dispatch must be one of {', '.join(DISPATCHES)}, not {self.dispatch!r}"
            )
        if self.reuse not in (None, False):
            raise ValueError("reuse must be False or None: this version does not reuse attention")
