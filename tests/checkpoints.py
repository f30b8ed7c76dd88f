"""Whole pipelines of MiniMax-H3, LTX-2 and HunyuanVideo 1.5, with every part tiny and random."""

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2TextConnectors
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import zoo

_TEXT = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "pad_token_id": 0}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_VISION_TOKENS = {"<|vision_start|>": 4, "<|image_pad|>": 5, "<|vision_end|>": 6}


def tokenizer():
    vocabulary = {"<pad>": 0, "cat": 1, "red": 2, "blue": 3, **_VISION_TOKENS}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    made.chat_template = "{{ 'cat ' * 108 }}{{ messages[-1]['content'] }}"
    return made


def ltx2():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    text = transformers.Gemma3Config(
        text_config=_TEXT | {"head_dim": 16}, vision_config=vision, mm_tokens_per_image=4
    )
    connector = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1}
    connector |= {"num_learnable_registers": None}
    both = {f"{kind}_connector_{n}": x for kind in ("video", "audio") for n, x in connector.items()}
    return diffusers.LTX2Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(8, 16, 32),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        diffusers.AutoencoderKLLTX2Audio(4, num_res_blocks=1, latent_channels=2, mel_bins=8),
        transformers.Gemma3ForConditionalGeneration(text),
        tokenizer(),
        LTX2TextConnectors(caption_channels=16, text_proj_in_factor=4, **both),
        zoo.build("LTX2Video")[0],
        LTX2Vocoder(16, 8, 2, [4], [2], [3], [[1]]),
    )


def hunyuan_15():
    text = transformers.Qwen2_5_VLTextConfig(**_TEXT, rope_parameters=_ROPE)
    glyphs = transformers.T5Config(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    return diffusers.HunyuanVideo15Pipeline(
        transformers.Qwen2_5_VLTextModel(text),
        tokenizer(),
        zoo.build("HunyuanVideo15", in_channels=9)[0],
        diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1
        ),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=9.0),
        transformers.T5EncoderModel(glyphs),
        transformers.ByT5Tokenizer(),
        diffusers.ClassifierFreeGuidance(4.0),
    )


def h3():
    """Like the published pipeline, it has a second transformer for requests with references."""
    language = _TEXT | {"num_hidden_layers": 51, "head_dim": 16, "rope_parameters": _ROPE}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 16, "deepstack_visual_indexes": []}
    statistics = {"latent_channels": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    image_token = _VISION_TOKENS["<|image_pad|>"]
    # Qwen3-VL's own processor needs torchvision. This one holds the same image processor in PIL.
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=16, max_pixels=64 * 64)
    pipe = diffusers.MiniMaxH3ModularPipeline()
    pipe.update_components(
        text_encoder=transformers.Qwen3VLForConditionalGeneration(
            transformers.Qwen3VLConfig(
                text_config=language, vision_config=vision, image_token_id=image_token
            )
        ),
        tokenizer=tokenizer(),
        processor=transformers.CLIPProcessor(pictures, tokenizer()),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(4,) * 6,
            layers_per_block=1,
            norm_num_groups=2,
            decoder_num_layers=1,
            decoder_num_attention_heads=1,
            decoder_attention_head_dim=16,
            **statistics,
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2,
            latent_dim=16,
            num_attention_heads=1,
            decoder_dim=128,
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            **statistics,
        ),
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
        transformer=zoo.build("MiniMaxH3")[0],
        transformer_ref=zoo.build("MiniMaxH3")[0],
        reference_image_short_edge=64,
    )
    return pipe


def save(build, folder):
    torch.manual_seed(0)
    build().save_pretrained(str(folder))
    return folder
