"""Finds a pipeline in a folder or on the hub, and loads one of its models."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModularPipeline
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from foveate.pipelines.damage import naming_damage

_INDEXES = DiffusionPipeline.config_name, ModularPipeline.config_name


def find_pipeline(name: str) -> tuple[str, dict[str, Any]]:
    """Its absolute path or its hub id, and its index of parts. No weights are read."""
    if (path := Path(name)).exists():
        if not any((path / index).is_file() for index in _INDEXES):
            raise FileNotFoundError(f"{name} has neither a run.json nor a {_INDEXES[0]}")
        name = str(path.resolve())
    elif not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        raise FileNotFoundError(f"{name} does not exist, and is not a hub id")
    failures = []
    for kind in (DiffusionPipeline, ModularPipeline):
        try:
            return name, kind.load_config(name)
        except OSError as error:
            failures.append(error)
    with naming_damage(name):
        raise OSError(
            f"cannot load {name}; check its name, your access and the network. {failures[0]}"
        )


def folder_with(name: str, part: str) -> Path:
    """The folder of a pipeline's `part`. Of a hub id, that alone is downloaded or found cached."""
    if Path(name, part).is_dir() or (Path(name).is_dir() and not Path(name, _INDEXES[1]).exists()):
        return Path(name, part)
    index = find_pipeline(name)[1]
    if len(entry := index.get(part) or []) > 2:  # a modular pipeline says where each part lies
        name, part = entry[2]["pretrained_model_name_or_path"], entry[2].get("subfolder") or ""
        if not Path(name).is_dir():
            wanted = [Path(part, files).as_posix() for files in ("*.json", "*.safetensors")]
            name = snapshot_download(name, allow_patterns=wanted)
    elif not Path(name).is_dir():
        others = dict.fromkeys(key for key in index if key != part)
        # A model's own loader would ask the hub for its shards, even when they are cached.
        name = DiffusionPipeline.download(name, use_safetensors=True, **others)
    return Path(name, part)


def load_model(kind: Any, name: str, part: str, dtype: torch.dtype) -> Any:
    with naming_damage(folder := folder_with(name, part)):
        model, found = kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    if found["missing_keys"]:
        raise ValueError(f"the {part} of {name} lacks {sorted(found['missing_keys'])[0]}")
    return model


def mapped_model(kind: Any, name: str, part: str) -> Any:
    """Load a model in the precision of its files, which are then mapped and not copied."""
    sizes: Counter[torch.dtype] = Counter()
    for file in folder_with(name, part).glob("*.safetensors"):
        with naming_damage(file):
            for x in load_file(file).values():
                sizes[x.dtype] += x.numel()
    usual = torch.float32, torch.bfloat16, torch.float16
    return load_model(kind, name, part, max(usual, key=sizes.__getitem__))
