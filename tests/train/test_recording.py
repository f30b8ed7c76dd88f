"""Recorded calls come back as they were made."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_flatten

import foveate
from foveate.data.cache import Cache, load
from foveate.train.recording import Recording, record

CPU = torch.device("cpu")
LATENTS = torch.randn(1, 2, 3, 4, 5)
TENSORS = st.builds(
    lambda shape, dtype: torch.arange(1.0, 2).expand(shape or [1]).reshape(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bool, torch.int32, torch.bfloat16, torch.float64]),
)
ARGUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | TENSORS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["tensor", "cpu", "dict", "tuple"]), inner)
    ),
)


class Model(nn.Module):
    def forward(self, hidden_states, timestep, other=None):
        return hidden_states


def recorded(folder, denoise, seed=0):
    model = Model()
    tensors = record(model, foveate.ModelSpec(), lambda: denoise(model), seed)
    return Recording(Cache(folder).entry((seed,), lambda: tensors))


@given(other=ARGUMENTS)
def test_any_plain_argument_comes_back_with_its_types(tmp_path_factory, other):
    recording = recorded(tmp_path_factory.mktemp("cache"), lambda model: model(LATENTS, 9, other))
    call = recording.call(0, 0)
    got, structure = tree_flatten(call.example(CPU).arguments)
    want, wanted = tree_flatten({"hidden_states": LATENTS, "timestep": 9, "other": other})
    assert structure == wanted and call.tokens == 60
    for x, y in zip(got, want, strict=True):
        assert type(x) is type(y)
        assert x.dtype == y.dtype and torch.equal(x, y) if torch.is_tensor(x) else x == y


def test_several_videos_cover_every_step_and_store_a_repeated_tensor_once(tmp_path):
    def denoise(model):
        latents = LATENTS.clone()
        for timestep in range(20, 0, -1):
            latents.fill_(timestep)  # in place, as some pipelines do
            for branch in (0, 1):
                model(latents, timestep, torch.full((3,), branch))

    seen = set()
    for seed in range(3):
        recording = recorded(tmp_path, denoise, seed)
        examples = [recording.call(n / 8, b).example(CPU) for n in range(8) for b in (0, 0.5)]
        calls = [each.arguments for each in examples]
        assert all((x["hidden_states"] == x["timestep"]).all() for x in calls)
        seen |= {(x["timestep"], int(x["other"][0])) for x in calls}
        assert len(load(recording.file)) <= 7 + 2 + 1
    assert len(seen) == 40


def test_each_call_comes_back_with_what_the_model_returned_for_it(tmp_path):
    class WithAudio(Model):
        def forward(self, hidden_states, timestep, other=None):
            return hidden_states * other, None, torch.full((2,), float(other))

    def denoise():
        for branch in (2, 3):
            model(LATENTS, 9, branch)[0].zero_()  # in place, as some pipelines do

    tensors = record(model := WithAudio(), foveate.ModelSpec(), denoise, 0)
    recording = Recording(Cache(tmp_path).entry((), lambda: tensors))
    for share, branch in ((0, 2), (0.5, 3)):
        want = [LATENTS * branch, torch.full((2,), float(branch))]
        torch.testing.assert_close(recording.call(0, share).example(CPU).outputs, want)


def test_what_cannot_be_recorded_is_named(tmp_path):
    with pytest.raises(TypeError, match="gives its transformer a Generator"):
        recorded(tmp_path, lambda model: model(LATENTS, 9, torch.Generator()))
    with pytest.raises(ValueError, match="never called the transformer"):
        recorded(tmp_path, lambda model: None)
