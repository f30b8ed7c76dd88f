"""What a job minimises: its family's own loss, or the distance from the dense model."""

import torch

from foveate import ranks
from foveate.data import runs
from foveate.data.cache import Item
from foveate.policy.config import Config, changed
from foveate.train import weights
from foveate.train.corpus import Corpus
from foveate.train.loop import Attach
from foveate.train.settings import Job
from foveate.train.step import Objective, distilling


def objective_of(job: Job, corpus: Corpus, device: torch.device, attach: Attach) -> Objective:
    settings, teacher = job.settings, None
    spec = None if corpus.encoder is None else corpus.encoder.spec
    if spec is not None and not settings.distil:
        return spec.loss
    has_clips = any(isinstance(each, Item) for each in (*corpus.training, *corpus.held_out))
    # With its LoRA turned off, a model that began with that LoRA would not be the original.
    if has_clips and (settings.tune == "full" or runs.find_model(settings.model).lora):
        teacher = weights.build(job, corpus, device, frozen=True)
        if ranks.count() > 1:
            attach(teacher, changed(Config(dispatch="dense"), cluster=settings.attention.cluster))
    return distilling(spec, teacher)
