"""Another scheduler for a pipeline, on the noise that its model was trained for."""

from typing import Any

import diffusers


def shift_of(scheduler: Any) -> float:
    """That of a flow. A config may also hold keys of an earlier scheduler, which have no effect."""
    taken = type(scheduler)._get_init_keys(type(scheduler))
    return next((scheduler.config[key] for key in ("flow_shift", "shift") if key in taken), 1.0)


def rescheduled(own: Any, name: str | None, shift: float | None) -> Any:
    """`own`, as another class or with another shift. Classes have different names for a flow."""
    kind, config = getattr(diffusers, name) if name else type(own), own.config
    taken = kind._get_init_keys(kind)
    shared = {key: value for key, value in config.items() if key in taken or key[0] == "_"}
    predicts = (
        "flow" if "FlowMatch" in type(own).__name__ else config.get("prediction_type", "flow")
    )
    if "flow" not in predicts:
        if shift is not None or "FlowMatch" in kind.__name__:
            raise ValueError(
                "this model is no flow, so it takes no --shift and no flow's scheduler"
            )
        return kind.from_config(shared)
    shift = shift or shift_of(own)
    if "FlowMatch" in kind.__name__:
        return kind.from_config(shared, shift=shift)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    if not flow.keys() <= taken:
        raise ValueError(f"{name} cannot sample a flow; try UniPCMultistepScheduler")
    return kind.from_config(shared, **flow)
