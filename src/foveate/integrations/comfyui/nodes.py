"""Foveate's nodes for ComfyUI."""

from pathlib import Path
from typing import Any

from foveate.integrations.apply import calibrated
from foveate.integrations.comfyui.families import family_of
from foveate.integrations.comfyui.sampling import Accelerator
from foveate.policy.config import PRESETS, Config

_KEY = "foveate"
_NONE, _AUTO = "none", "auto"


def _calibrations() -> list[str]:
    """The files in `models/foveate`."""
    import folder_paths

    folder = str(Path(folder_paths.models_dir) / _KEY)
    folder_paths.folder_names_and_paths.setdefault(_KEY, ([folder], {".safetensors"}))
    return folder_paths.get_filename_list(_KEY)


def _tolerance(text: str) -> float | str:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return text.strip().lower()


class Foveate:
    DESCRIPTION = "Makes a Wan, HunyuanVideo or LTX-Video model faster to sample."
    CATEGORY, FUNCTION, RETURN_TYPES = "advanced/model", "patch", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        hint = (
            f"{', '.join(PRESETS)}, or a relative error up to 1; larger is faster. "
            f"{_AUTO} is the calibration's, or else balanced."
        )
        return {
            "required": {
                "model": ("MODEL",),
                "tolerance": ("STRING", {"default": _AUTO, "tooltip": hint}),
            },
            "optional": {
                "calibration": ([_NONE, *_calibrations()], {"tooltip": "From models/foveate."})
            },
        }

    def patch(self, model: Any, tolerance: str = _AUTO, calibration: str = _NONE) -> tuple[Any]:
        import folder_paths
        from comfy.patcher_extension import WrappersMP

        family_of(model.model.diffusion_model)
        wanted, file = _tolerance(str(tolerance)), None
        if calibration != _NONE:
            if calibration not in _calibrations():
                raise FileNotFoundError(f"the calibration {calibration} is not in models/{_KEY}")
            file = folder_paths.get_full_path(_KEY, calibration)
        settings = {} if wanted == _AUTO else {"tolerance": wanted}
        accelerator, model = Accelerator(*calibrated(Config(), file, settings)), model.clone()
        model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, accelerator.sample)
        model.set_attachments(_KEY, accelerator)
        return (model,)


class FoveateReport:
    DESCRIPTION = "What Foveate did in a model's last sampling. The latent makes it wait for that."
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = "advanced/model", "read", ("STRING",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "latent": ("LATENT",)}}

    def read(self, model: Any, latent: object) -> dict[str, Any]:
        if (accelerator := model.get_attachment(_KEY)) is None:
            raise ValueError("connect the model that comes out of the Foveate node")
        return {"ui": {"text": [accelerator.report]}, "result": (accelerator.report,)}


NODE_CLASS_MAPPINGS = {"Foveate": Foveate, "FoveateReport": FoveateReport}
NODE_DISPLAY_NAME_MAPPINGS = {"FoveateReport": "Foveate Report"}
