"""The steps of a run, with its logs and checkpoints."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.launcher import LaunchConfig

from foveate import ranks
from foveate.data.runs import Recipe, Settings
from foveate.devices import best_device
from foveate.policy.config import Config, forces_sparse
from foveate.progress import bar, say
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.runtime.report import Report
from foveate.train import checkpoint, review
from foveate.train.batches import Batches, Draw
from foveate.train.checkpoint import Progress
from foveate.train.corpus import Corpus
from foveate.train.metrics import Metrics
from foveate.train.step import Batch, Objective, make_optimizer, train_step

Attach = Callable[[Any, Config], Handle]
_USUAL_GRACE = 30  # seconds, after which torchrun kills a rank that it has signalled


class Stopped(Exception):
    """A signal ended the job, after its checkpoint was written."""

    def __init__(self, step: int, number: int) -> None:
        super().__init__(f"Stopped and saved at step {step}; the same command resumes")
        self.status = 128 + number


@contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Yields the signals that arrive. A second Ctrl-C acts at once."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        # Not under torchrun, which repeats the terminal's signal.
        if number == signal.SIGINT and caught and not ranks.joined():
            raise KeyboardInterrupt
        caught.append(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield caught


def _warn_if_killed_within(seconds: float) -> None:
    """Warn if torchrun would kill this rank before a step and a checkpoint of `seconds` end."""
    name, adjustable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", hasattr(LaunchConfig, "shutdown_timeout")
    left = float(os.getenv(name, _USUAL_GRACE) if adjustable else _USUAL_GRACE)
    if "TORCHELASTIC_RUN_ID" in os.environ and seconds > left:
        cure = f"set {name}={math.ceil(3 * seconds)}" if adjustable else "signal a rank instead"
        say(
            f"A step and a checkpoint take {seconds:.0f} s, and torchrun kills {left:g} s after a "
            f"signal; to keep the last steps, {cure}"
        )


def _warn_of_dense_blocks(report: Report, settings: Settings) -> None:
    """Warn of blocks that were trained only with dense attention, and will generate with sparse."""
    dense = sum(block.stage == 1 for block in report.blocks)
    if dense and forces_sparse(settings.attention) and settings.tune != "predictors":
        say(
            f"{dense} of {len(report.blocks)} blocks were still dense when training ended, because "
            "their predictors did not yet select keys accurately enough. When you generate, these "
            "blocks will use sparse attention although they were never trained with it. Train for "
            "more steps, or start again with `--selector pooled` (`selector='pooled'` in Python)"
        )


def learning_rate(settings: Settings, step: int) -> float:
    warm = step / settings.warm_up_steps if settings.warm_up_steps else 1.0
    decay = (settings.steps - step + 1) / settings.decay_steps if settings.decay_steps else 1.0
    return settings.learning_rate * min(warm, 1.0, decay)


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


class Loop:
    def __init__(
        self,
        run: Path,
        recipe: Recipe,
        corpus: Corpus,
        model: Any,
        attach: Attach,
        objective: Objective,
    ) -> None:
        self.run, self.recipe, self.settings = run, recipe, recipe.settings
        self.corpus, self.model, self.attach = corpus, model, attach
        self.objective = objective
        self.optimizer = make_optimizer(model, self.settings.weight_decay)
        self.progress, self.resumed = Progress(0, {}), checkpoint.latest(run)
        if self.resumed is not None:
            self.progress = checkpoint.read_progress(self.resumed)
            checkpoint.load(self.resumed, model, self.optimizer, self.progress.step)
        self.handle = self._handle()
        self.metrics: Metrics | None = None
        self.pending: list[Tensor] = []
        self.step_seconds = 0.0
        self.before = self.handle.report()
        self.logged = self.saved = time.perf_counter()

    def _handle(self) -> Handle:
        """Apply Foveate for the next step, with the state of the checkpoint or the base model."""
        settings, step, base = self.settings, self.progress.step, Path(self.settings.model)
        if step < min(settings.short.steps, settings.steps):
            return self.attach(self.model, Config(dispatch="dense"))
        handle = self.attach(self.model, settings.attention)
        if step > settings.short.steps and self.resumed is not None:
            stored.read_config(self.resumed)
            handle.load_state_dict(stored.read_state(self.resumed))
        elif self.recipe.base is not None and (base / stored.NAME).is_file():
            same_size = stored.read_config(base).rank == settings.attention.rank
            if same_size:
                stored.load_into(handle, base)
        return handle

    def finish(self) -> None:
        """Take the steps that are left."""
        settings, device = self.settings, best_device()
        corpus, done = self.corpus, self.progress.step
        batches = Batches(corpus.training, corpus.texts.get(""), corpus.encoder, settings)
        with ExitStack() as stack:
            if ranks.rank() == 0 and done < settings.steps:
                self.metrics = stack.enter_context(closing(Metrics(self.run, done)))
            caught = stack.enter_context(_signals_deferred())
            # Each bucket may need a graph for short windows, plain, watched and sparse ones, and
            # a teacher's.
            graphs = 256 + 6 * len(batches.buckets)
            limits: Any = {"recompile_limit": graphs, "accumulated_recompile_limit": graphs}
            stack.enter_context(torch._dynamo.config.patch(limits))
            advance = stack.enter_context(bar("Training", settings.steps, done))
            for drawn in batches.draws(done, self.progress.cursors):
                self.optimizer.param_groups[0]["lr"] = learning_rate(settings, drawn.step)
                split = [Batch(each, self.objective) for each in batches.split(drawn, device)]
                figures = train_step(self.model, self.optimizer, split, settings.max_grad_norm)
                self.handle.step()
                self.pending.append(figures)
                self.progress = Progress(drawn.step, drawn.cursors)
                advance(self._after(drawn, caught))
        if self.progress.step > done:
            say(str(report := self.handle.report()))
            _warn_of_dense_blocks(report, settings)

    def _after(self, drawn: Draw, caught: list[int]) -> str | None:
        """Log, validate, save and sample if those are due. Returns a note for the progress bar."""
        settings, log, step = self.settings, self.settings.log, drawn.step
        overdue = time.perf_counter() - self.saved > log.checkpoint_seconds
        stop, overdue_anywhere = ranks.tally(len(caught), overdue)
        last, switch = step == settings.steps, step == settings.short.steps
        save = stop or overdue_anywhere or last or _every(log.checkpoint_every, step)
        validate = _every(log.validate_every, step) or (last and log.validate_every > 0)
        validate = validate and bool(self.corpus.held_out) and not stop
        note = None
        if save or validate or switch or _every(log.every, step):
            note = self._log(drawn, validate)
        if save:
            state = self.model, self.optimizer, self.handle, self.progress
            start = time.perf_counter()
            checkpoint.save(self.run, *state, log.checkpoints_kept)
            self.saved = time.perf_counter()
            _warn_if_killed_within(self.saved - start + self.step_seconds)
        if stop and not last:
            raise Stopped(step, caught[0] if caught else signal.SIGTERM)
        if _every(log.sample_every, step) and not stop:
            with self.handle.validating():
                review.write_samples(self.run, step, self.model, self.corpus, self.recipe)
        if switch:
            self.handle = self._handle()
        if not self.pending:
            self.logged, self.before = time.perf_counter(), self.handle.report()
        return note

    def _log(self, drawn: Draw, validate: bool) -> str:
        """Write the means since the last line. It waits for the GPU."""
        sums = ranks.tally(*torch.stack(self.pending).mean(0).tolist())
        loss, norm = (each / ranks.count() for each in sums)
        if not math.isfinite(loss + norm):
            what = f"loss is {loss}" if not math.isfinite(loss) else f"gradient's norm is {norm}"
            raise FloatingPointError(
                f"the {what} at step {drawn.step}; the last checkpoint is untouched"
            )
        report, before = self.handle.report(), self.before
        calls = [each.sparse_calls + each.dense_calls for each in (report, before)]
        tokens = drawn.windows[0].tokens
        ran_sparse = report.sparse_calls > before.sparse_calls
        self.step_seconds = (time.perf_counter() - self.logged) / len(self.pending)
        figures: dict[str, Any] = {
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": learning_rate(self.settings, drawn.step),
            "seconds_per_step": self.step_seconds,
            "tokens": tokens,
            "attention": "+".join(report.backends) if ran_sparse else "dense",
            "keep": (report.keep * calls[0] - before.keep * calls[1]) / (calls[0] - calls[1]),
        }
        for name in ("stage", "recall", "sparsity", "group", "stretch"):
            if any(values := [getattr(block, name) for block in report.blocks]):
                figures[name] = values
        if validate:
            with self.handle.validating():
                figures["validation_loss"] = review.validation_loss(
                    self.model, self.corpus, self.settings, objective=self.objective
                )
        if self.metrics is not None:
            self.metrics.write(drawn.step, figures)
        self.pending = []
        return f"loss {loss:.3g}, {tokens} tokens, {figures['keep']:.0%} of the keys"
