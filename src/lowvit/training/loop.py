"""The training loop: when to step, log, validate, save and stop.

A request to stop takes effect at once, except while there are steps that the checkpoint lacks. Then all ranks finish
their step and save.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lowvit import devices, distributed, files, signals
from lowvit.checkpoint.container import write_checkpoint
from lowvit.console import bar, log
from lowvit.data.batches import Batch
from lowvit.errors import LowvitError
from lowvit.models.card import card_of
from lowvit.paths import BEST, LAST
from lowvit.stepping.objective import METERS
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.table import task_named
from lowvit.tasks.task import Score
from lowvit.training.evaluation import numbers
from lowvit.training.job import RunOptions
from lowvit.training.run import run_folder
from lowvit.training.run.metrics import Metrics
from lowvit.training.run.state import RunState, Summary, is_worse, keeps_up

Scorer = Callable[[nn.Module], Score]


class Selector(NamedTuple):
    """Scores checkpoints on held-back training images, so that no choice flatters the validation score."""

    score: Scorer
    labelled: bool


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        score: Scorer,
        selector: Selector | None,
        options: RunOptions,
        batch: int,
        state: RunState,
    ) -> None:
        """``state`` is what the last checkpoint held beside the model. Its step and scores are kept up to date."""
        self.stepper, self.score, self.selector, self.options, self.state = stepper, score, selector, options, state
        self.model, self.folder, self.batch = stepper.model, options.out, batch
        self.steps, self.epoch_steps = stepper.schedule.steps, stepper.schedule.epoch_steps
        self.log_every = options.log_every or self.batch * min(max(self.steps // 20, 1), 20)
        self.task, self.saved_step = task_named(state.task), state.step
        self.results: list[Tensor] = []  # of the steps since the last log
        self.seconds = self.waited = 0.0
        if state.stepper:
            stepper.load_state_dict(state.stepper)
            state.stepper = None  # it is as large as several models
        validated = state.scores["last"]["step"] if "last" in state.scores else -1
        self.metrics = Metrics(self.folder, state.step, validated) if distributed.rank() == 0 else None

    @property
    def step(self) -> int:
        """Optimizer steps done."""
        return self.state.step

    @property
    def _awaits_validation(self) -> bool:
        if "last" not in self.state.scores:
            return True
        is_due = self.step % (self.epoch_steps * (self.options.val_interval or 1)) == 0 or self.step == self.steps
        return is_due and self.state.scores["last"]["step"] != self.step

    def _due(self, samples: int | None) -> bool:
        return samples is not None and self.step * self.batch // samples > (self.step - 1) * self.batch // samples

    def _write(self, kind: str, values: dict[str, float]) -> None:
        values = {"samples": self.step * self.batch, "epoch": self.step / self.epoch_steps, **values}
        log.info(
            "%s step %d: %s", kind, self.step, ", ".join(f"{k} {v:.6g}" for k, v in values.items() if "/" not in k)
        )
        if self.metrics:
            self.metrics.write(kind, self.step, values)

    def _diverged(self, step: int) -> LowvitError:
        return LowvitError(f"Training went non-finite at step {step}; {self.folder / LAST} is from before. Lower --lr.")

    def _log(self) -> float:
        """Write the metrics since the last call, and return their mean loss."""
        results = distributed.summed(torch.stack(self.results).cpu()) / distributed.world_size()
        for index in (~results[:, 0].isfinite()).nonzero()[:1]:
            raise self._diverged(self.step - len(results) + int(index) + 1)
        meters = dict(zip(METERS, results.mean(0).tolist(), strict=False))
        timing = {"seconds_per_sample": self.seconds / len(results) / self.batch, "data_wait_seconds": self.waited}
        rate = self.stepper.schedule.rate(self.step - 1)
        self._write("train", {**meters, "lr": rate, **timing, **self.stepper.constraints.metrics()})
        self.results, self.seconds, self.waited = [], 0.0, 0.0
        return meters["loss"]

    def _write_model(self, name: str, state: dict[str, Any] | None = None) -> None:
        model = self.model if state else self.stepper.scored
        distributed.on_first(lambda: write_checkpoint(self.folder / name, model, card_of(model), state))

    def _write_summary(self) -> None:
        distributed.on_first(lambda: files.write_json(self.folder / run_folder.SUMMARY, self.summary()))

    def _is_best(self, score: Score) -> bool:
        state, summary = self.state, self.summary()
        if state.selects_on_validation:
            return "best" not in state.scores or not is_worse(score, state.scores["best"], summary)
        if self.selector is None:
            return True
        summary["labelled"] = self.selector.labelled
        if state.peak is None or not is_worse(score, state.peak, summary):
            state.peak = numbers(score)
        return keeps_up(score, state.peak, summary)

    def _validate(self) -> None:
        model = self.stepper.scored
        for each in dict.fromkeys([self.model, model]):
            distributed.copy_from_first(each.buffers())  # BatchNorm statistics drift apart between ranks
        score, scores, task = self.score(model), self.state.scores, self.task
        epochs = (self.step - scores["last"]["step"]) // self.epoch_steps if "last" in scores else 0
        self._write("validation", numbers(score) | {"epoch_seconds": self.state.epoch_seconds / max(epochs, 1)})
        self.state.epoch_seconds = 0.0
        scores["last"] = score | {"step": self.step}
        trained = "start" in scores
        scores.setdefault("start", scores["last"])
        judged = self.selector.score(model) if self.selector else score
        # Until learned widths are settled, the model may not keep to its budget.
        if self.step >= self.stepper.constraints.settle_step and self._is_best(judged):
            scores["best"] = scores["last"]
            self._write_model(BEST)
        self._write_summary()
        if trained:
            epoch = -(-self.step // self.epoch_steps)
            log.warning("Epoch %d: %s", epoch, task.in_words(score))
            self.stepper.schedule.observe(judged[task.headline])
            if self.options.keep_every and epoch % self.options.keep_every == 0:
                self._write_model(f"epoch-{epoch:04}.safetensors")

    def summary(self) -> Summary:
        return Summary(
            version=run_folder.VERSION,
            steps=self.steps,
            epoch_steps=self.epoch_steps,
            step=self.step,
            seconds=self.state.seconds,
            labelled=self.state.labelled,
            reference_is_float=self.state.reference_is_float,
            scores=self.state.scores,
            task=self.task.name,
            ranks_by_divergence=self.state.ranks_by_divergence,
            int8=self.state.int8,
        )

    def _save(self) -> None:
        if self.results:
            self._log()
        if not torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all():
            raise self._diverged(self.step)
        self._write_model(LAST, vars(replace(self.state, stepper=self.stepper.state_dict() if self.step else None)))
        self.saved_step = self.step
        self._write_summary()

    def _next_batch(self, batches: Iterator[Batch]) -> Batch:
        """If any rank has none, or was asked to stop, all of them save and stop."""
        problem: BaseException | None = None
        try:
            signals.check()
            batch = next(batches)
        except (LowvitError, signals.Stopped) as error:
            problem = error
        if problem := distributed.first_problem(problem):
            if self.step > self.saved_step:
                self._save()
            raise problem
        return batch

    @devices.when_memory_runs_out("training", "Continue with --resume auto and a higher --grad-accum-steps.")
    def _take_step(self, batches: Iterator[Batch], progress: tqdm) -> None:
        asked = time.perf_counter()
        batch = self._next_batch(batches)
        self.waited += time.perf_counter() - asked
        self.results.append(self.stepper(self.step, batch))
        self.state.step += 1
        took = time.perf_counter() - asked
        self.seconds += took
        self.state.seconds += took
        self.state.epoch_seconds += took
        progress.update(self.batch)
        if self._due(self.options.preview_every) and distributed.rank() == 0:
            run_folder.write_preview(self.folder, self.step * self.batch, batch.images)
        if self._due(self.log_every):
            progress.set_postfix_str(f"loss {self._log():.4f}", refresh=False)
        if self._awaits_validation or self._due(self.options.save_every):
            self._save()

    def _step_until_validation(self, batches: Iterator[Batch], progress: tqdm) -> None:
        try:
            self._take_step(batches, progress)  # it may compile for minutes, and there is nothing to lose yet
            with signals.deferred():
                while not self._awaits_validation:
                    self._take_step(batches, progress)
        except (Exception, signals.Stopped):
            # Ranks cannot agree on anything after a crash, but a lone process can keep the steps before it.
            if distributed.world_size() == 1 and self.step > self.saved_step and not self.stepper.is_updating:
                with signals.deferred():
                    self._save()
            raise

    def run(self, batches: Iterator[Batch], reference: nn.Module | None) -> Summary:
        """Train to the end, and return the summary. ``reference`` is the model that the scores are compared with."""
        try:
            with signals.explaining_crashes():
                self._run(batches, reference)
        except signals.Stopped as stop:
            message = f"Stopped and saved at step {self.saved_step} of {self.steps}. Continue with --resume auto."
            raise signals.Stopped(stop.number, message) from None
        finally:
            if self.metrics:
                self.metrics.close()
        return self.summary()

    def _run(self, batches: Iterator[Batch], reference: nn.Module | None) -> None:
        is_new = not self.state.scores
        if is_new and reference is not None:
            self.state.scores["reference"] = self.score(reference)
        with bar("Training", self.steps * self.batch, "crops", self.step * self.batch) as progress:
            while self._awaits_validation or self.step < self.steps:
                if not self._awaits_validation:
                    self._step_until_validation(batches, progress)
                self._validate()
                # Other scores wait for the next save. A run that stops before it just validates again.
                if is_new or self.step == self.steps:
                    self._save()
                is_new = False
