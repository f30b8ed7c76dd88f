"""Another scheduler for a pipeline, on the noise that its model was trained for."""

from typing import Any

import diffusers


def shift_of(scheduler: Any) -> float:
    """A flow scheduler's shift. Keys that an earlier scheduler left in the config are ignored."""
    taken = type(scheduler)._get_init_keys(type(scheduler))
    return next((scheduler.config[key] for key in ("flow_shift", "shift") if key in taken), 1.0)


def rescheduled(own: Any, name: str | None, shift: float | None) -> Any:
    """The scheduler `own`, as another class or with another shift.

    The classes have different names for the settings of flow matching.
    """
    kind, config = getattr(diffusers, name) if name else type(own), own.config
    taken = kind._get_init_keys(kind)
    shared = {key: value for key, value in config.items() if key in taken or key[0] == "_"}
    predicts = (
        "flow" if "FlowMatch" in type(own).__name__ else config.get("prediction_type", "flow")
    )
    if "flow" not in predicts:
        if shift is not None or "FlowMatch" in kind.__name__:
            raise ValueError(
                "this model does not use flow matching, so it takes no --shift and no flow "
                "matching scheduler"
            )
        return kind.from_config(shared)
    shift = shift or shift_of(own)
    if "FlowMatch" in kind.__name__:
        return kind.from_config(shared, shift=shift)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    if not flow.keys() <= taken:
        raise ValueError(f"{name} cannot sample a flow matching model; try UniPCMultistepScheduler")
    return kind.from_config(shared, **flow)
