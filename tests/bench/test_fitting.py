import diffusers
import pytest
import torch

from foveate.bench import fitting

TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 2, "ffn_dim": 16}
TEXT = {"vocab_size": 384, "d_model": 4096, "d_ff": 8, "num_layers": 1, "num_heads": 1}


@pytest.mark.parametrize(
    ("name", "billions"), [("Wan 2.1 1.3B", 1.42), ("Wan 2.2 TI2V-5B", 5.0), ("Wan 2.2 A14B", 14.3)]
)
def test_the_transformers_have_their_published_sizes(name, billions):
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(**fitting.MODELS[name].transformer)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.01)


def test_a_small_model_fills_its_cache_and_reuses_it(fast_host):
    vae, video = {"base_dim": 2, "num_res_blocks": 1}, {"frames": 13, "height": 512, "width": 512}
    model = fitting.Published(TRANSFORMER, vae, {"boundary_ratio": 0.875}, video, TEXT)
    row = fitting.measure(model, 8)
    assert "2 blocks" in row["foveate"]["cache"] and row["offload"] == "none"
    # The second branch at the anchors, and both branches after them.
    assert row["foveate"]["sparse_calls"] == 2 * 3
    assert [*row["foveate"]["step_seconds"]] == [*fitting.STEPS]
