"""Foveate's nodes for ComfyUI. Saved workflows hold inputs by position, so new ones go last."""

from pathlib import Path
from typing import Any

from foveate.files import prepare_output
from foveate.integrations.apply import calibrated
from foveate.integrations.comfyui import checking
from foveate.integrations.comfyui.sampling import KEY, Accelerator
from foveate.policy.config import PRESETS, Config
from foveate.runtime import stored

_CATEGORY = "advanced/model"
_NONE, _AUTO = "none", "auto"
_SAMPLER_INPUTS = {
    "noise": ("NOISE",),
    "guider": ("GUIDER", {"tooltip": "With the model that comes out of the Foveate node."}),
    "sampler": ("SAMPLER",),
    "sigmas": ("SIGMAS",),
    "latent_image": ("LATENT",),
    "vae": ("VAE", {"tooltip": "The video's. The PSNR is that of the decoded frames."}),
}


def _files(suffix: str = ".safetensors") -> list[str]:
    """Those in `models/foveate`, and in any folders that the user has added under that name."""
    import folder_paths

    folder_paths.add_model_folder_path(KEY, str(Path(folder_paths.models_dir) / KEY))
    return [name for name in folder_paths.get_filename_list(KEY) if name.endswith(suffix)]


def _chosen_file(kind: str, name: str, suffix: str = ".safetensors") -> Path | None:
    import folder_paths

    if name == _NONE:
        return None
    if name not in _files(suffix):
        raise FileNotFoundError(f"the {kind} {name} is not in models/{KEY}")
    return Path(folder_paths.get_full_path(KEY, name))


def _new_file(prefix: str, suffix: str) -> tuple[Path, Path]:
    """A numbered file in `models/foveate` that can be written, and its name there."""
    import folder_paths

    _files()
    root = folder_paths.get_folder_paths(KEY)[0]
    folder, stem, number, *_ = folder_paths.get_save_image_path(prefix.strip(), root)
    prepare_output(file := Path(folder) / f"{stem}_{number:05}_{suffix}")
    return file, file.relative_to(root)


def _number_or_name(text: object) -> float | str:
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        return str(text).strip().lower()


def _shown(text: str, *results: object) -> dict[str, Any]:
    """A node's results, the last of which is a text that it also shows on the canvas."""
    return {"ui": {"text": [text]}, "result": (*results, text)}


class Foveate:
    DESCRIPTION = (
        "Makes any model faster to sample, by forecasting steps. MiniMax-H3, LTX, Wan and "
        "HunyuanVideo also get sparse attention."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = _CATEGORY, "patch", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = [_NONE, *_files()]
        hints = {
            "tolerance": f"{', '.join(PRESETS)}, or a relative error up to 1; larger is faster. "
            f"{_AUTO} is the calibration's, or else balanced.",
            "calibration": "A file that Foveate Calibrate has saved in models/foveate.",
            "keep": "The least share of the keys that sparse attention keeps, or exactly that "
            "share if dispatch is sparse. 0 leaves it to Foveate.",
            "dispatch": "auto protects the video. sparse and dense force that attention at every "
            "step, and forecast none.",
            "lora_settings": "The foveate.safetensors of a LoRA that Foveate has trained, copied "
            "into models/foveate. The other inputs override it, unless they are auto or 0.",
            "costs": "This GPU's times, which Foveate Doctor has saved in models/foveate.",
        }
        share = {"default": 0.0, "min": 0.0, "max": 1.0, "step": 0.01}
        optional: dict[str, tuple[object, dict[str, object]]] = {
            "calibration": (files, {}),
            "keep": ("FLOAT", {**share, "advanced": True}),
            "dispatch": ([_AUTO, "sparse", "dense"], {"advanced": True}),
            "lora_settings": (files, {"advanced": True}),
            "costs": ([_NONE, *_files(".json")], {"advanced": True}),
        }
        tolerance = "STRING", {"default": _AUTO, "tooltip": hints["tolerance"]}
        return {
            "required": {"model": ("MODEL",), "tolerance": tolerance},
            "optional": {
                name: (kind, {**options, "tooltip": hints[name]})
                for name, (kind, options) in optional.items()
            },
        }

    def patch(
        self,
        model: Any,
        tolerance: str = _AUTO,
        calibration: str = _NONE,
        keep: float = 0.0,
        dispatch: str = _AUTO,
        lora_settings: str = _NONE,
        costs: str = _NONE,
    ) -> tuple[Any]:
        from comfy.patcher_extension import WrappersMP

        trained = _chosen_file("file of LoRA settings", lora_settings)
        config = stored.read_config(trained.parent, trained.name) if trained else Config()
        given = {
            "tolerance": _number_or_name(tolerance),
            "dispatch": dispatch,
            "keep": keep or _AUTO,
            "costs": _chosen_file("costs file", costs, ".json") or _AUTO,
        }
        settings = {name: value for name, value in given.items() if value != _AUTO}
        found = _chosen_file("calibration", calibration)
        config, variant = calibrated(config, found, settings, is_stored=trained is not None)
        accelerator, model = Accelerator(config, variant, trained), model.clone()
        model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, KEY)
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, accelerator.sample)
        model.set_attachments(KEY, accelerator)
        return (model,)


class FoveateReport:
    DESCRIPTION = "Shows what Foveate did, and what it could not do. The latent makes it wait."
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = _CATEGORY, "read", ("STRING",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "latent": ("LATENT",)}}

    def read(self, model: Any, latent: object) -> dict[str, Any]:
        if (accelerator := model.get_attachment(KEY)) is None:
            raise ValueError("connect the model that comes out of the Foveate node")
        return _shown(accelerator.report)


class FoveateCompare:
    DESCRIPTION = (
        "Samples from one seed with Foveate and without it. It gives both results, their times "
        "and the PSNR between them."
    )
    CATEGORY, FUNCTION, OUTPUT_NODE = _CATEGORY, "compare", True
    RETURN_TYPES = "LATENT", "LATENT", "IMAGE", "IMAGE", "FLOAT", "FLOAT", "FLOAT", "STRING"
    RETURN_NAMES = (
        *("latent_with", "latent_without", "frames_with", "frames_without"),
        *("seconds_with", "seconds_without", "psnr", "report"),
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": _SAMPLER_INPUTS}

    def compare(self, **inputs: Any) -> dict[str, Any]:
        found = checking.compare(checking.SamplerInputs(**inputs))
        return _shown(
            str(found),
            *(found.fast.latent, found.plain.latent, found.fast_frames, found.plain_frames),
            *(found.fast.seconds, found.plain.seconds, found.psnr),
        )


class FoveateCalibrate:
    DESCRIPTION = (
        "Finds the fastest settings that reach a PSNR on this model and schedule, and saves them "
        "for the Foveate node. It takes the time of about 8 videos."
    )
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = _CATEGORY, "calibrate", ("STRING",), True
    RETURN_NAMES = ("report",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        hint = f"A PSNR in dB to the video without Foveate, or one of {', '.join(PRESETS)}."
        own = {
            "target": ("STRING", {"default": "balanced", "tooltip": hint}),
            "filename_prefix": ("STRING", {"default": "calibration"}),
        }
        return {"required": _SAMPLER_INPUTS | own}

    def calibrate(self, target: str, filename_prefix: str, **inputs: Any) -> dict[str, Any]:
        file, name = _new_file(filename_prefix, ".safetensors")
        wanted = _number_or_name(str(target).lower().strip().removesuffix("db"))
        found = checking.calibrate(checking.SamplerInputs(**inputs), wanted)
        found.save(file)
        return _shown(
            f"{found}\n\nSaved as {name}. Press R to refresh the lists, choose "
            f"it as the Foveate node's calibration, and set its tolerance to {_AUTO}."
        )


class FoveateDoctor:
    DESCRIPTION = (
        "Checks each sparse attention kernel on this GPU, times it beside your dense attention, "
        "and says how many tokens a video needs before sparse attention is faster. It takes under "
        "a minute."
    )
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = _CATEGORY, "examine", ("STRING",), True
    RETURN_NAMES = ("report",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        save = {
            "default": True,
            "tooltip": "Save the times in a file to choose under costs in the Foveate node.",
        }
        model = {"tooltip": "Connect a model to time the attention kernel that it would use."}
        return {"required": {"save": ("BOOLEAN", save)}, "optional": {"model": ("MODEL", model)}}

    def examine(self, save: bool, model: Any = None) -> dict[str, Any]:
        diagnosis = checking.examine(model)
        if not save or diagnosis.timings is None:
            return _shown(str(diagnosis))
        file, name = _new_file("costs", ".json")
        diagnosis.timings.save(file)
        return _shown(
            f"{diagnosis}\n\nSaved as {name}. Press R to refresh the lists, and choose it as the "
            "Foveate node's costs."
        )


_NODES = Foveate, FoveateReport, FoveateCompare, FoveateCalibrate, FoveateDoctor
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {
    name: name.replace("Foveate", "Foveate ").strip() for name in NODE_CLASS_MAPPINGS
}
