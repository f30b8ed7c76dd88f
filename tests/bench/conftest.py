import pytest

from foveate.bench import widening


@pytest.fixture
def narrower(monkeypatch):
    """Widening then gives a model that is still tiny."""
    for name, size in (("HEADS", 6), ("HEAD_DIM", 16), ("FFN_DIM", 75)):
        monkeypatch.setattr(widening, name, size)
