"""The training loop: steps, log rows, validation and checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from edgedet.analysis.metrics import evaluate_detections
from edgedet.config.training import Loop
from edgedet.data.dataset import Split
from edgedet.data.loader import Batch
from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.models.weights_file import Checkpoint, write_checkpoint
from edgedet.terminal import console, progress_bar
from edgedet.train.early_stop import reason_to_stop
from edgedet.train.learner import Learner
from edgedet.train.pictures import draw_predictions
from edgedet.train.processes import Processes
from edgedet.train.schedule import Schedule
from edgedet.train.work_dir import WorkDir

_SAVE_SECONDS = 300  # The most work that a kill can lose in a long epoch.
_MOST_STEPS_A_ROW = 50  # Of the log. A short epoch has two rows.
# MMDetection's names, so that one tool reads both kinds of log.
_LOG_NAMES = {"AP": "bbox_mAP", "AP50": "bbox_mAP_50", "AP75": "bbox_mAP_75"}
_LOG_NAMES |= {f"AP{size}": f"bbox_mAP_{size}" for size in "sml"}


@dataclass(frozen=True)
class _Step:
    number: int  # From 1.
    terms: dict[str, Tensor]
    files: tuple[str, ...]
    waited_s: float


@dataclass(kw_only=True)
class Trainer:
    """Takes steps, and writes the log, validations and checkpoints of a run."""

    learner: Learner
    schedule: Schedule
    loop: Loop
    val: Split
    folder: WorkDir
    processes: Processes
    template: Checkpoint  # All but the weights.
    identity: dict[str, Any]  # What must not change when the run is resumed.
    step: int = 0
    best: dict[str, float] = field(default_factory=dict)  # The summary of the best validation.
    validations: list[dict[str, float]] = field(default_factory=list)  # For early stopping.

    def train(self, batches: Iterator[Batch]) -> None:
        """Take a step on each batch, until they end or the run stops early."""
        per_epoch, total = self.schedule.steps_per_epoch, self.schedule.steps
        log_every = min(max(per_epoch // 2, 1), _MOST_STEPS_A_ROW)
        window: list[_Step] = []
        if self._stops_early():
            return
        with progress_bar(self.processes.first) as bar:
            task = bar.add_task("Training", total=total, completed=self.step)
            started = ready = saved = time.perf_counter()
            for batch in batches:
                waited = time.perf_counter() - ready
                terms = self.learner.step(batch, self.step)
                self.step += 1
                window.append(_Step(self.step, terms, batch.files, waited))
                due = self._validation_due()
                place = self.step % per_epoch  # 0 at an epoch's end.
                if due or place % log_every == 0:
                    loss = self._log(window, started)
                    bar.update(task, description=f"Epoch {self._epoch()}, loss {loss:.3f}")
                    if due:
                        self._validate(loss)
                    if due or place == 0 or time.perf_counter() - saved > _SAVE_SECONDS:
                        self.save_last()
                        saved = time.perf_counter()
                    if due and self._stops_early():
                        return
                    window, started = [], time.perf_counter()
                bar.advance(task)
                ready = time.perf_counter()

    def _stops_early(self) -> bool:
        """Only the first process scores validations, so it decides for all."""
        if (rule := self.loop.early_stopping) is None or self.step == self.schedule.steps:
            return False
        reason = self.processes.from_first(lambda: reason_to_stop(rule, self.validations))
        if reason and self.processes.first:
            console.print(f"Stopping early, after epoch {self._epoch()}: {reason}.")
        return reason is not None

    def _epoch(self) -> int:
        return math.ceil(self.step / self.schedule.steps_per_epoch)

    def _validation_due(self) -> bool:
        done, rest = divmod(self.step, self.schedule.steps_per_epoch if self.loop.by_epoch else 1)
        regular = not rest and self.loop.validates_after(done)
        return regular or self.step == self.schedule.steps

    def _log(self, window: list[_Step], started: float) -> float:
        """Check the steps since the last row, write their mean as a row, and return its loss."""
        own = torch.stack([torch.stack(list(step.terms.values())) for step in window]).cpu()
        table = torch.stack(self.processes.gather(own)).mean(0)
        broken = [step for step, row in zip(window, table, strict=True) if not row.isfinite().all()]
        if broken or not self.learner.is_finite():
            step = broken[0] if broken else window[-1]
            files = [file for part in self.processes.gather(step.files) for file in part]
            raise EdgedetError(
                f"The {'loss is' if broken else 'weights are'} not finite at iteration "
                f"{step.number}, whose batch holds: {', '.join(files)}\n"
                f"{self.folder.last} has the last good weights. "
                "Check those files, or start anew with --init and a lower optimizer lr."
            )
        means = dict(zip(window[0].terms, table.mean(0).tolist(), strict=True))
        if self.processes.first:
            place = (self.step - 1) % self.schedule.steps_per_epoch + 1
            row = {"mode": "train", "epoch": self._epoch(), "iter": place, "step": self.step}
            timing = {
                "time": round((time.perf_counter() - started) / len(window), 5),
                "data_time": round(sum(step.waited_s for step in window) / len(window), 5),
            }
            self.folder.append({**row, "lr": self.learner.rate(self.step - 1), **means, **timing})
        return means["loss"]

    def _validate(self, loss: float) -> None:
        model, count = self.learner.result.eval(), self.processes.count
        rows = range(self.processes.rank, len(self.val), count)
        classes = ("object",) if model.config.proposals_only else self.val.classes
        parts = self.processes.gather([model.detect(self.val[row].read(), classes) for row in rows])
        self.learner.model.train()
        # Each process took every `count`th image, so this restores their order.
        found = [parts[row % count][row // count] for row in range(len(self.val))]
        self.best = self.processes.from_first(lambda: self._record(found, loss))

    def _record(self, found: list[Detections], loss: float) -> dict[str, float]:
        """Score a validation, keep the weights if they are the best, and return the best scores."""
        proposals = self.learner.model.config.proposals_only
        metrics = evaluate_detections(self.val, found, proposals=proposals)
        self.template = replace(self.template, best_threshold=metrics.best_threshold)
        summary = metrics.summary
        shown = ("AR@100", "recall50@100") if proposals else ("AP", "AP50")
        if self.loop.early_stopping:
            self.validations.append(summary)
        named = {_LOG_NAMES.get(key, key): value for key, value in summary.items()}
        self.folder.append({"mode": "val", "epoch": self._epoch(), "step": self.step, **named})
        improved = sum(summary[key] - self.best.get(key, -1) for key in shown) >= 0
        scores = ", ".join(f"{key} {summary[key]:.3f}" for key in shown)
        mark = " (best)" if improved else ""
        console.print(f"Epoch {self._epoch()}: loss {loss:.3f}, {scores}{mark}")
        if not improved:
            return self.best
        write_checkpoint(self.folder.best, self._checkpoint())
        draw_predictions(metrics, self.folder.predictions)
        return summary

    def _checkpoint(self) -> Checkpoint:
        weights, ranges = self.learner.result.stored()
        return replace(self.template, weights=weights, ranges=ranges)

    def save_last(self) -> None:
        """Write last.pth, with all that is needed to resume from this step."""
        if self.processes.first:
            progress = {"step": self.step, "best": self.best, "log_size": self.folder.log_size()}
            progress["validations"] = self.validations
            resume = {**progress, "identity": self.identity, "learner": self.learner.state()}
            write_checkpoint(self.folder.last, replace(self._checkpoint(), resume=resume))

    def start(self, last: Checkpoint | None) -> None:
        """Begin a new run in the folder, or pick up the one that `last` was saved from."""
        log_size = 0
        if last is None or last.resume is None:
            self.save_last()
        else:
            self.learner.restore(last.resume["learner"])
            self.step, self.best, log_size = (last.resume[k] for k in ("step", "best", "log_size"))
            self.validations = last.resume.get("validations", [])
        if self.processes.first:
            self.folder.start_log(log_size)
