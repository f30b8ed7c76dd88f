"""Runs a step's two guidance branches at once, each on half of the ranks.

A doubled batch is simply cut in two. Where a sampler calls the model twice, the second call is
guessed from the step before and run beside the first. Its output is handed over only if the real
call is that very one, so a wrong guess costs time and changes nothing.
"""

from typing import Any

import torch

from foveate.reuse.branches import copied, same

Arguments = dict[str, Any]
STEPPED = ("hidden_states", "timestep")
"""The arguments that change from step to step. The others are a branch's conditions."""


def conditions(given: Arguments) -> Arguments:
    return {name: x for name, x in given.items() if name not in STEPPED}


def batch_halves(given: Arguments) -> tuple[Arguments, Arguments] | None:
    if (batch := given["hidden_states"].shape[0]) % 2:
        return None
    cut = {
        n: x.chunk(2) for n, x in given.items() if torch.is_tensor(x) and x.shape[:1] == (batch,)
    }
    first, second = ({**given, **{name: x[i] for name, x in cut.items()}} for i in range(2))
    return first, second


class Guesses:
    """The calls of one request. `answer` is the output for the call that was guessed."""

    def __init__(self) -> None:
        self.answer: Any = None
        self._calls: list[Arguments] = []  # with the latest latents and timestep
        self._guess: Arguments | None = None

    def came_true(self, given: Arguments) -> bool:
        guess, self._guess = self._guess, None
        if guess is None or not same(guess, given):
            self.answer = None
            return False
        self._calls.append(guess)
        return True

    def halves(self, given: Arguments) -> tuple[Arguments, Arguments] | None:
        """This call and the one that should follow it, if the last step had such a pair."""
        earlier, now = self._calls, copied(given)
        if earlier and all(same(earlier[0][name], now[name]) for name in STEPPED):
            earlier.append(now)
            return None
        self._calls = [now]
        if len(earlier) != 2 or not same(conditions(earlier[0]), conditions(now)):
            return None
        guess = {**earlier[1], **{name: now[name] for name in STEPPED}}
        shapes = [{n: getattr(x, "shape", None) for n, x in each.items()} for each in (now, guess)]
        if shapes[0] != shapes[1]:
            return None
        self._guess = guess
        return given, guess
