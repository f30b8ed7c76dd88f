"""The built-in text encoder: a fixed vector for each word, with no weights to load."""

import hashlib
import re
import unicodedata

import torch
from torch import Tensor

WORDS = 32
WIDTH = 256


def encode_text(caption: str) -> Tensor:
    """`[32, 256]`: the first 32 words, then zeros. A word is the bits of its SHA-256, as ±1.

    Trained runs depend on this function, so its results must never change.
    """
    vectors = torch.zeros(WORDS, WIDTH)
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", caption).casefold())
    for vector, word in zip(vectors, words, strict=False):
        digest = torch.tensor(list(hashlib.sha256(word.encode()).digest()))
        vector.copy_((digest[:, None] >> torch.arange(8) & 1).flatten() * 2 - 1)
    return vectors
