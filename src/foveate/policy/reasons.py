"""Why a saving is not used. Code compares these members, and only the report shows their text."""

from collections.abc import Mapping
from enum import Enum


class Reason(Enum):
    """Each has a short `label` for tables, and an `explanation` that says what the user can do.

    Both may name facts of the request in braces, such as `{tokens}`.
    """

    # Settings
    DENSE_AS_ASKED = "as asked", "the settings ask for dense attention"
    REUSE_OFF = "reuse is off", "reuse is off under these settings; pass reuse=True"
    AS_TRAINED = "as trained", "the model attends just as it did in training"
    CHANGES_TRAINED_VIDEO = (
        "as trained, at this tolerance",
        "it would change the trained model's video by more than the tolerance; raise that",
    )
    KEEP_TOO_HIGH = (
        "low sparsity: keep is above {break_even:.0%}, where dense is faster",
        "keep is above {break_even:.0%}, where dense attention is faster; lower keep",
    )
    DISABLED_BY_RULES = "left out", "the benchmark leaves this choice out"

    # The size of the video, and the GPU
    SEQUENCE_TOO_SHORT = (
        "sequence too short to gain ({tokens} tokens)",
        "a sequence of {tokens} tokens is too short to gain; a longer or larger video would",
    )
    DENSE_KERNEL_FASTER = (
        "the dense attention kernel is faster",
        "your dense attention kernel is faster at this size; a longer or larger video may gain",
    )
    SELECTION_TOO_LARGE = (
        "the selection needs too much memory",
        "the selected keys would need too much GPU memory; make a shorter or smaller video",
    )
    NO_KERNEL = (
        "no sparse kernel runs on this GPU at this precision",
        "no sparse kernel runs here; they need bfloat16 or float16, and either a recent "
        "comfy-kitchen or Triton with an NVIDIA GPU from Ampere on; foveate doctor says more",
    )
    BLOCK_KERNEL = (
        "comfy-kitchen's kernel chooses its own keys",
        "comfy-kitchen's kernel chooses its own blocks of keys, so it also has one keep ratio for "
        "all heads and no order by content; Foveate's own kernels, which need Triton, have those",
    )
    NO_BACKWARD = (
        "the backend has no backward pass",
        "the backend has no backward pass; choose another backend to train",
    )
    NO_ROOM = "no room", "nothing fits into the cache's memory budget; raise cache_gib"
    OUT_OF_MEMORY = "memory ran out", "GPU memory ran out; lower cache_gib"
    LAYOUTS_DIFFER = (
        "the calls differ in layout",
        "the calls of a step are laid out differently on the ranks; give them one size",
    )

    # The host and its sampler
    NO_REQUEST = (
        "no request",
        "the model was called outside a pipeline; put the loop inside `with handle.request(...)`",
    )
    GRADIENTS_ENABLED = "gradients", "gradients are enabled; sample under torch.no_grad()"
    OTHER_CACHE = (
        "another cache",
        "{other_cache} is on, and decides what to skip; turn it off to let Foveate decide",
    )
    STOCHASTIC_SAMPLER = (
        "stochastic sampler",
        "{sampler} adds noise at each step; choose a deterministic sampler, such as Euler",
    )
    SAMPLER_READS_BRANCHES = (
        "the sampler reads each CFG branch",
        "{sampler} also uses the unconditional prediction, which a forecast does not give; choose "
        "a sampler without CFG++",
    )
    IRREGULAR_SAMPLER = (
        "irregular sampler",
        "{sampler} does not go through its sigmas with one set of latents; choose a sampler such "
        "as Euler",
    )
    LATENTS_DO_NOT_FOLLOW = (
        "the latents do not follow",
        "the latents do not follow the model's predictions, as when a sampler or a callback adds "
        "noise at each step; choose a deterministic sampler, such as Euler",
    )
    LATENTS_DIVIDED = (
        "the latents are divided",
        "each rank holds a part of the latents, so the ranks could not agree on a forecast; run "
        "this model without sequence parallelism to get forecasts",
    )
    MUTABLE_ARGUMENT = (
        "mutable argument",
        "the model is given an object that it may write to, such as a KV cache, or returns "
        "more than tensors; call it with tensors alone",
    )
    INPUTS_CHANGED = (
        "inputs changed",
        "the prompt, the weights or the model change every few steps, or sigma rises; "
        "keep them the same for longer",
    )
    TOO_FEW_STEPS = (
        "first steps",
        "the request has too few steps, since the first three measure the model and the last one "
        "usually checks the result; more steps would gain",
    )
    BRANCHES_DIFFER = (
        "branches differ",
        "the CFG branches differ in more than their prompts, so each needs its own attention",
    )

    # The error
    TOO_INACCURATE = (
        "sparse attention would err too much",
        "the error would be too large for this tolerance; raise tolerance",
    )
    NO_TIME_TO_PROBE = (
        "no time to try sparse attention",
        "sparse attention erred too much in the blocks where it was tried, and trying the others "
        "would have made the request slower; raise tolerance",
    )
    NOT_FINITE = (
        "not finite",
        "the model's predictions are not finite; check the prompt's embeddings and the precision",
    )
    ANCHOR = "anchors", "every computed step was needed as an anchor; raise tolerance"
    ANCHOR_MISSING = (
        "its anchor was left out",
        "another tool skipped the blocks that were to be reused; turn that tool off",
    )

    # Training
    TRAINING_TOO_INACCURATE = (
        "low sparsity: error above {allowed_error:g} with {break_even:.0%} kept",
        "the error is above {allowed_error:g} with {break_even:.0%} of the keys; raise tolerance",
    )
    PREDICTORS_NOT_READY = "predictors not ready", "the predictors are not ready; train for longer"
    RECALL_COLLAPSED = "recall collapsed", "the predictors' recall fell; train for longer"

    # Attention that the kernels cannot express
    MASK_HIDES_VIDEO = (
        "its mask hides some of the video",
        "the attention mask hides some of the video, which the sparse kernels cannot do",
    )
    MASK_NOT_OF_KEYS = (
        "its mask is not one of keys alone",
        "the attention mask differs from query to query, which the sparse kernels cannot do",
    )
    NOT_SELF_ATTENTION = (
        "its queries and keys differ in shape",
        "the attention is not plain self-attention over the whole video",
    )
    DROPOUT_OR_SCALE = (
        "it has dropout, or a scale of its own",
        "the attention has dropout or a scale of its own, which the sparse kernels lack",
    )
    OTHER_ATTENTION = (
        "another tool's attention",
        "another node or the checkpoint already makes attention sparse, or changes its result; "
        "remove that node to let Foveate decide",
    )
    OUT_OF_REACH = (
        "out of reach",
        "attention was out of reach, since another node's patch replaces the code that calls it; "
        "remove that node to gain",
    )
    SEVERAL_GPUS = (
        "several GPUs",
        "the conditions run on several GPUs in threads, where attention is left as it is",
    )
    UNKNOWN_ATTENTION = (
        "unknown attention",
        "Foveate does not know this model's attention, so it can only forecast steps",
    )

    def label(self, facts: Mapping[str, object]) -> str:
        return self.value[0].format_map(facts)

    def explanation(self, facts: Mapping[str, object]) -> str:
        return self.value[1].format_map(facts)
