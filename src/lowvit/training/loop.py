"""The training loop: when to step, log, evaluate, save and stop."""

import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lowvit import distributed, files
from lowvit.console import bar, log
from lowvit.data.batches import Batch
from lowvit.errors import LowvitError
from lowvit.formats.checkpoint import write_checkpoint
from lowvit.formats.resolve import BEST, LAST
from lowvit.models.card import card_of
from lowvit.training import run_folder
from lowvit.training.evaluation import Score
from lowvit.training.job import RunOptions
from lowvit.training.stepper import Stepper


class Interrupted(LowvitError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM, so that the loop can stop between two steps."""
    received: list[int] = []
    previous = {n: signal.signal(n, lambda number, _: received.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Loop:
    def __init__(
        self, stepper: Stepper, score: Callable[[nn.Module], Score], options: RunOptions, state: dict[str, Any]
    ) -> None:
        """``state`` is what the last checkpoint held beside the model. Its step and scores are kept up to date."""
        assert options.batch_size is not None
        self.stepper, self.score, self.options, self.state = stepper, score, options, state
        self.model, self.folder, self.batch = stepper.model, options.out, options.batch_size
        self.steps, self.epoch_steps = stepper.schedule.steps, stepper.schedule.epoch_steps
        self.results: list[Tensor] = []  # of the steps since the last log
        self.seconds = self.waited = 0.0
        if state["stepper"]:
            stepper.load_state_dict(state["stepper"])
        self.metrics = (
            run_folder.Metrics(self.folder, self.step if state["scores"] else -1) if distributed.rank() == 0 else None
        )

    @property
    def step(self) -> int:
        """Optimizer steps done."""
        return self.state["step"]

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
        loss, hits = results.mean(0).tolist()
        timing = {"seconds_per_sample": self.seconds / len(results) / self.batch, "data_wait_seconds": self.waited}
        rate = self.stepper.schedule.rate(self.step - 1)
        self._write(
            "train", {"loss": loss, "top1": 100 * hits, "lr": rate, **timing, **self.stepper.steering.metrics()}
        )
        self.results, self.seconds, self.waited = [], 0.0, 0.0
        return loss

    def _write_model(self, name: str, state: dict[str, Any] | None = None) -> None:
        distributed.on_first(lambda: write_checkpoint(self.folder / name, self.model, card_of(self.model), state))

    def _evaluate(self) -> None:
        distributed.copy_from_first(self.model.buffers())  # BatchNorm statistics drift apart between ranks
        score, scores = self.score(self.model), self.state["scores"]
        self._write("validation", score.brief() | {"epoch_seconds": self.state["epoch_seconds"]})
        self.state["epoch_seconds"] = 0.0
        scores["last"] = asdict(score) | {"step": self.step}
        trained = "start" in scores
        scores.setdefault("start", scores["last"])
        # Until learned widths are settled, the model may not keep to its budget.
        settled = self.step >= self.stepper.steering.settle_step
        if settled and ("best" not in scores or score.top1 >= scores["best"]["top1"]):
            scores["best"] = scores["last"]
            self._write_model(BEST)
        if trained:
            epoch = -(-self.step // self.epoch_steps)
            log.warning("Epoch %d: top-1 %.2f, top-5 %.2f", epoch, score.top1, score.top5)
            self.stepper.schedule.observe(score.top1)
            if self.options.keep_every and epoch % self.options.keep_every == 0:
                self._write_model(f"epoch-{epoch:04}.safetensors")

    def summary(self) -> dict[str, Any]:
        kept = {key: self.state[key] for key in ("step", "seconds", "labelled", "reference_is_float", "scores")}
        return {"version": run_folder.VERSION, "steps": self.steps, "epoch_steps": self.epoch_steps, **kept}

    def _save(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise self._diverged(self.step)
        distributed.on_first(lambda: files.write_json(self.folder / run_folder.SUMMARY, self.summary()))
        self._write_model(LAST, self.state | {"stepper": self.stepper.state_dict() if self.step else None})

    def _take_steps(self, batches: Iterable[Batch], received: list[int]) -> None:
        log_every = self.options.log_every or self.batch * min(max(self.steps // 20, 1), 20)
        with bar("Training", self.steps * self.batch, "crops", self.step * self.batch) as progress:
            asked = time.perf_counter()
            for batch in batches:
                arrived = time.perf_counter()
                self.results.append(self.stepper(self.step, batch))
                self.state["step"] += 1
                took = time.perf_counter() - asked
                self.waited += arrived - asked
                self.seconds += took
                self.state["seconds"] += took
                self.state["epoch_seconds"] += took
                progress.update(self.batch)

                stop = bool(distributed.summed(torch.tensor(len(received))))
                ends_epoch = self.step % self.epoch_steps == 0 or self.step == self.steps
                saves = stop or ends_epoch or self._due(self.options.save_every)
                if self._due(self.options.preview_every) and distributed.rank() == 0:
                    run_folder.write_preview(self.folder, self.step * self.batch, batch.images)
                if saves or self._due(log_every):
                    progress.set_postfix_str(f"loss {self._log():.4f}", refresh=False)
                if ends_epoch:
                    self._evaluate()
                if saves:
                    self._save()
                if stop and self.step < self.steps:
                    message = f"Stopped and saved at step {self.step} of {self.steps}. Continue with --resume auto."
                    raise Interrupted(message, received[0] if received else signal.SIGTERM)
                asked = time.perf_counter()

    def _saving_on_bad_data(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        try:
            yield from batches
        except LowvitError:
            if self.results and distributed.world_size() == 1:  # other ranks would not know to join in
                self._log()
                self._save()
            raise

    def run(self, batches: Iterable[Batch], reference: nn.Module | None) -> dict[str, Any]:
        """Train to the end, and return the summary. ``reference`` is the model that the scores are compared with."""
        try:
            if not self.state["scores"]:
                if reference is not None:
                    self.state["scores"]["reference"] = asdict(self.score(reference))
                self._evaluate()
                self._save()
            with _deferred_signals() as received:
                self._take_steps(self._saving_on_bad_data(batches), received)
        finally:
            if self.metrics:
                self.metrics.close()
        return self.summary()
