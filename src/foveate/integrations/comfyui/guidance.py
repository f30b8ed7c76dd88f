"""What ComfyUI's guider does in a prediction, as far as a request must know it."""

from collections.abc import Iterator, Mapping
from typing import Any


def is_guided(guider: Any) -> bool:
    """Whether a prediction may have several CFG branches."""
    from comfy.samplers import CFGGuider

    scales = [x for name, x in vars(guider).items() if "cfg" in name and isinstance(x, float | int)]
    # A guider of another kind that shows no scales of its own may do anything.
    is_opaque = type(guider).predict_noise is not CFGGuider.predict_noise and len(scales) < 2
    always_both = guider.model_options.get("disable_cfg1_optimization", False)
    return is_opaque or always_both or any(scale != 1 for scale in scales)


def post_cfg_functions(model_options: Mapping[str, Any]) -> int:
    """How many there are. A CFG++ sampler adds one, by which it reads the unconditional branch."""
    return len(model_options.get("sampler_post_cfg_function", ()))


def _switching_sigmas(condition: Mapping[str, Any]) -> Iterator[float]:
    yield from (condition[end] for end in ("timestep_start", "timestep_end") if end in condition)
    control = condition.get("control")
    while control is not None:
        yield from control.timestep_range or ()
        control = control.previous_controlnet
    for hook in getattr(condition.get("hooks"), "hooks", ()):
        yield from (keyframe.start_t for keyframe in hook.hook_keyframe.keyframes)


def switching_sigmas(guider: Any) -> list[float]:
    """Where a prompt or a ControlNet begins or ends, or a hooked LoRA changes its strength."""
    conditions = (each for listed in guider.conds.values() for each in listed or ())
    return sorted({float(sigma) for each in conditions for sigma in _switching_sigmas(each)})
