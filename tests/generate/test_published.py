"""Published configurations at full size, on the meta device, and real tokenizers."""

import json

import diffusers
import pytest
import torch
from huggingface_hub import hf_hub_download

from foveate.data.encoders import Pretrained
from foveate.generate.requests import request_for
from foveate.integrations.spec import grid_of
from foveate.pipelines.memory import needed_offload
from foveate.pipelines.spec import Example
from tests import families

WAN_14B = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824}
WAN_5B = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336}
WAN_5B |= {"in_channels": 48, "out_channels": 48}
VAE_5B = {"z_dim": 48, "scale_factor_spatial": 16}
COG_5B = {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True}
COG_1_5 = {"patch_size_t": 2, "sample_height": 300, "sample_width": 300, "sample_frames": 81}

# The pipeline and its index, the transformer, the VAE; then the usual video's grid of tokens,
# its frame rate, steps and guidance, and how the weights lie on cards of 8, 24 and 80 GiB.
PUBLISHED = {
    "Wan 1.3B": (
        ("Wan", {}, {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}, {}),
        ((21, 30, 52), 16, 50, 5, "none none none"),
    ),
    "Wan 2.2 A14B": (
        ("Wan", {"boundary_ratio": 0.875}, WAN_14B, {}),
        ((21, 30, 52), 16, 40, 4, "group group model"),
    ),
    "Wan 2.2 5B": (
        ("Wan", {"expand_timesteps": True}, WAN_5B, VAE_5B),
        ((31, 22, 40), 24, 50, 5, "group none none"),
    ),
    "HunyuanVideo": (("HunyuanVideo", {}, {}, {}), ((33, 45, 80), 24, 50, 6, "group group none")),
    "CogVideoX 2B": (("CogVideoX", {}, {}, {}), ((13, 30, 45), 8, 50, 6, "none none none")),
    "CogVideoX 1.5": (
        ("CogVideoX", {}, COG_5B | COG_1_5, {}),
        ((11, 48, 85), 16, 50, 6, "group none none"),
    ),
}


def configured(folder, family, index, transformer, vae):
    """A checkpoint with no weights. Returns its transformer."""
    with torch.device("meta"):
        model = getattr(diffusers, f"{family}Transformer3DModel")(**transformer)
        getattr(diffusers, f"AutoencoderKL{family}")(**vae).save_config(folder / "vae")
    model.save_config(folder / "transformer")
    diffusers.CogVideoXDDIMScheduler().save_config(folder / "scheduler")
    index = {"_class_name": f"{family}Pipeline", **index}
    (folder / "model_index.json").write_text(json.dumps(index))
    return model


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_usual_request_suits_the_whole_model_and_common_cards(name, tmp_path):
    checkpoint, (grid, fps, steps, guidance, offloads) = PUBLISHED[name]
    model, encoder, seen = configured(tmp_path, *checkpoint), Pretrained(str(tmp_path)), {}
    spec, request = encoder.spec, request_for(encoder, None)
    assert (spec.usual().fps, request.steps, request.guidance) == (fps, steps, guidance)

    def see(_, args, kwargs):
        seen["grid"] = grid_of(model, spec.MODEL, {"hidden_states": [*args, *kwargs.values()][0]})

    model.register_forward_pre_hook(see, with_kwargs=True)
    shape = encoder.latents.shape(request.frames, request.height, request.width)
    with torch.device("meta"):
        clean, text = torch.empty(1, *shape), torch.empty(1, 226, 4096)
        extra = {"coin": torch.ones(1), "pooled": torch.empty(1, 768), "mask": torch.ones(1, 226)}
        example = Example(clean, clean, torch.ones(1), text, extra)
    assert spec.loss(model, example).shape == () and seen["grid"] == grid

    sizes = [2 * model.num_parameters()] * (1 if spec.boundary is None else 2)
    assert [needed_offload(sizes, gib * 2**30) for gib in (8, 24, 80)] == offloads.split()


def downloaded(repository, file):
    try:
        return hf_hub_download(repository, file)
    except OSError:
        pytest.skip(f"needs {repository} from the hub")


def tokenizer_with(family, folder, file, kind):
    """That of a checkpoint which has `file` for its tokenizer, and names the class `kind`."""
    families.build(family).save_pretrained(folder)
    for each in (folder / "tokenizer").iterdir():
        each.unlink()
    (folder / "tokenizer" / file.rpartition("/")[2]).symlink_to(file)
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    index = json.loads((folder / "model_index.json").read_text())
    index["tokenizer"] = ["transformers", kind]
    (folder / "model_index.json").write_text(json.dumps(index))
    encoder = Pretrained(str(folder))
    return encoder.part(encoder.spec.TEXT_PARTS).tokenizer


PROMPT = "A café at night: 3 dogs, running."


def test_a_tokenizer_of_bytes_like_hunyuans_is_used_as_it_was_saved(tmp_path):
    from tokenizers import Tokenizer

    file = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = tokenizer_with(families.hunyuan, tmp_path, file, "LlamaTokenizerFast")
    assert tokenizer(PROMPT).input_ids == Tokenizer.from_file(file).encode(PROMPT).ids


def test_a_sentencepiece_model_like_cogvideoxs_loads(tmp_path):
    from sentencepiece import SentencePieceProcessor

    file = downloaded("google-t5/t5-small", "spiece.model")
    tokenizer = tokenizer_with(families.cogvideox, tmp_path, file, "T5Tokenizer")
    assert tokenizer(PROMPT).input_ids == [*SentencePieceProcessor(file).encode(PROMPT), 1]
