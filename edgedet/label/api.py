"""The job behind `edgedet label`: pick frames, ask the teacher, split, and write the dataset."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from edgedet.box_filter import Thresholds, read_thresholds
from edgedet.detector import Device, parse_device
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.label.ask import ask_teacher
from edgedet.label.classes import DOUBT_SHARE, Classes, Judge, Labels, read_classes, teacher_names
from edgedet.label.dataset import write_split
from edgedet.label.folder import FORMAT, DatasetFolder
from edgedet.label.journal import Journal, open_journal
from edgedet.label.scan import Position, Scan
from edgedet.label.split import Splits, split_by_time
from edgedet.label.teacher import open_teacher, teacher_name
from edgedet.media.inputs import Input, Sources, find_inputs
from edgedet.terminal import console, progress_bar

log = logging.getLogger(__name__)

MAX_IMAGES = 20_000  # Each frame that is looked at is compared with all that are kept.
_LINE_EVERY_S = 30  # Progress in a log, where no bar is drawn.


@dataclass(frozen=True, kw_only=True)
class LabelSummary:
    """What a dataset holds. As text, it is the summary that the command prints."""

    folder: Path
    teacher: str
    looked_at: int  # Frames.
    picked: int
    train: int  # Images.
    val: int
    empty: int  # Of both splits: images with no label.
    in_gap: int  # Picked, and left out between training and validation.
    spare_empty: int  # Picked, and left out because there were enough empty ones.
    per_class: dict[str, int]  # Labels.
    ignore_regions: int
    problems: list[str] = field(default_factory=list)  # Sources that were unreadable or cut.

    def __str__(self) -> str:
        labels = ", ".join(f"{name} {count:,}" for name, count in self.per_class.items())
        lines = [
            f"Frames: {self.looked_at:,} looked at, {self.picked:,} picked. Left out: "
            f"{self.in_gap:,} in the gap before validation, {self.spare_empty:,} spare empty.",
            f"Images: {self.train:,} train, {self.val:,} val, of which {self.empty:,} empty.",
            f"Model-labelled by {self.teacher}: {labels}. Ignore regions: {self.ignore_regions:,}.",
            f"Look through {self.folder / 'sheets'}, then train with --data {self.folder}",
        ]
        if self.problems:
            lines.append(f"Sources that could not be read in full: {len(self.problems):,}")
        return "\n".join(lines)


def label_dataset(
    source: Sources,
    *,
    teacher: PathLike,
    classes: Classes,
    output: PathLike,
    images: int = 300,
    score_thr: Thresholds | None = None,
    fps: float = 2.0,
    seconds: float | None = None,
    device: Device = "auto",
    progress: bool = True,
) -> LabelSummary:
    """Write a model-labelled COCO dataset. After a kill, the same call goes on from there.

    Args:
        source: A video, image, folder, camera or stream, or a list of them.
        teacher: A model file, a checkpoint, a name from `edgedet models`, or a hub id or folder.
        classes: The teacher's classes to label, or a zero-shot teacher's prompts. Several can
            become one: "person,vehicle=car+bus" or {"vehicle": ["car", "bus"]}.
        output: A new or empty folder, or an earlier result that has not been changed.
        images: The most frames that the teacher sees.
        score_thr: The lowest score of a label, also by class. From half of it, a box is an ignore
            region. By default, it suits the teacher.
        fps: How many frames a second are candidates.
        seconds: Read this much of each video, and watch cameras for this long. By default, videos
            are read to their end, and cameras until Ctrl-C.
        device: Where the teacher runs, as in `Detector`.
        progress: Whether to show progress and the summary, on stderr.

    Raises:
        EdgedetError: If an option, the teacher or the folder is unusable, no source can be read,
            or the teacher finds nothing.
    """
    mapping = read_classes(classes)
    _require_limits(images, seconds)
    parse_device(device)
    name = teacher_name(teacher)
    folder = DatasetFolder(output)
    inputs = find_inputs(source, fps)
    picking = _digest([list(map(_source_identity, inputs)), images, fps, seconds])
    teaching = _digest([_file_identity(teacher), [*mapping.items()], read_thresholds(score_thr)])
    say: Callable[[str], None] = console.print if progress else lambda _: None

    record = folder.record()
    if record and record.get("job") == [picking, teaching] and _is_final(record):
        say(f"{folder.path} already holds this dataset. It is left as it is.")
        return LabelSummary(folder=folder.path, **record["summary"])
    folder.require_replaceable([teacher, *(item.address for item in inputs)])

    with ExitStack() as stack:
        journal = stack.enter_context(_journal_in(folder))
        prompts = teacher_names(mapping)
        model = stack.enter_context(open_teacher(teacher, prompts, folder.work, device=device))
        judge = Judge(mapping, model.classes, score_thr, model.threshold)
        if _resume(journal, folder, picking, teaching):
            say(f"Going on with the unfinished run in {folder.path}.")
        live = any(item.live for item in inputs)
        if live and seconds is None:
            say("Watching. Press Ctrl-C once to stop and label the picked frames.")

        counts = [item.frames for item in inputs]
        total = None if None in counts or seconds else sum(filter(None, counts))
        with _progress("Picking frames", total, show=progress) as report:
            scanned = Scan(inputs, journal, limit=images, seconds=seconds, report=report).run()
        picks = journal.picks()
        with _progress("Labelling", len(picks), show=progress) as report:
            ask_teacher(journal, model.stage, judge, report)

        answers = journal.answers(judge.classes)
        splits = split_by_time(picks, answers)
        summary = _summarise(folder.path, name, scanned, splits, answers)
        _check_result(summary, judge)
        info = {
            "description": f"Model-labelled by {name}, with edgedet label.",
            "edgedet_label": FORMAT,
            "teacher": name,
            "teacher_classes": mapping,
            "score_thr": judge.filter.by_name,
            "ignore_from": {key: low * DOUBT_SHARE for key, low in judge.filter.by_name.items()},
        }
        folder.clear_staging()
        for split, chosen in (("train", splits.train), ("val", splits.val)):
            write_split(folder.staging, split, chosen, answers, journal, info)
        facts = {key: value for key, value in asdict(summary).items() if key != "folder"}
        folder.publish({"job": [picking, teaching], "live": live, "summary": facts})
    folder.remove_work()
    say(str(summary))
    return summary


def _require_limits(images: int, seconds: float | None) -> None:
    if not (isinstance(images, int) and 2 <= images <= MAX_IMAGES):
        raise EdgedetError(f"The number of images must be 2 to {MAX_IMAGES:,}, not {images!r}.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise EdgedetError(f"The number of seconds must be above 0, not {seconds!r}.")


def _is_final(record: dict[str, Any]) -> bool:
    """Whether the same job would give the same dataset. A camera or a lost source may not."""
    return not (record["live"] or record["summary"]["problems"])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _file_identity(path: PathLike) -> object:
    """Return what changes when the file or folder does. A name that is neither is itself."""
    if os.path.isdir(path):
        return [_file_identity(file) for file in sorted(Path(path).iterdir()) if file.is_file()]
    if not os.path.isfile(path):
        return str(path)
    status = os.stat(path)
    return [os.path.realpath(path), status.st_size, status.st_mtime_ns]


def _source_identity(item: Input) -> object:
    """Never from a secret, since even its hash would give a weak password away."""
    if item.live:
        return item.name
    if item.kind in ("pipe", "pipeline") or item.address != item.name:
        return os.urandom(16).hex()  # Nothing shows that it will give the same frames again.
    return _file_identity(item.address)


@contextmanager
def _journal_in(folder: DatasetFolder) -> Iterator[Journal]:
    """Open the folder's journal. A run that fails before its first pick leaves nothing."""
    was_there = folder.path.exists()
    folder.work.mkdir(parents=True, exist_ok=True)
    unused = False
    try:
        with open_journal(folder.work / "journal.sqlite") as journal:
            try:
                yield journal
            finally:
                unused = not journal.picks()
    finally:
        if unused:
            folder.remove_work()
            if not was_there:
                folder.path.rmdir()


def _resume(journal: Journal, folder: DatasetFolder, picking: str, teaching: str) -> bool:
    """Drop from the journal what belongs to another job, and return whether any picks are left."""
    if journal.fact("picking") != picking:
        if any(pick.live for pick in journal.picks()):
            raise EdgedetError(
                f"{folder.path} holds a camera's frames from an unfinished run.\nFinish it with "
                "the same sources, --images, --fps and --seconds, or choose another folder."
            )
        journal.restart(picking=picking)
    if journal.fact("teaching") != teaching:
        journal.forget_answers(teaching=teaching)
    return bool(journal.picks())


@contextmanager
def _progress(text: str, total: int | None, *, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many frames are done."""
    with progress_bar(show) as bar:
        task = bar.add_task(text, total=total)
        last_line = time.monotonic()

        def report(done: int) -> None:
            nonlocal last_line
            if not bar.disable:
                bar.update(task, completed=done)
            elif show and time.monotonic() - last_line > _LINE_EVERY_S:
                last_line = time.monotonic()
                console.print(f"{text}: {done:,}" + (f" of {total:,}" if total else ""))

        yield report


def _summarise(
    folder: Path, teacher: str, scanned: Position, splits: Splits, answers: dict[int, Labels]
) -> LabelSummary:
    kept: Sequence[Labels] = [answers[pick.number] for pick in splits.train + splits.val]
    names = [name for labels in kept for name in labels.sure.names]
    return LabelSummary(
        folder=folder,
        teacher=teacher,
        looked_at=scanned.looked_at,
        picked=len(answers),
        train=len(splits.train),
        val=len(splits.val),
        empty=sum(not len(labels.sure) for labels in kept),
        in_gap=splits.in_gap,
        spare_empty=splits.spare_empty,
        per_class={name: names.count(name) for name in kept[0].sure.classes},
        ignore_regions=sum(len(labels.doubtful) for labels in kept),
        problems=scanned.problems,
    )


def _check_result(summary: LabelSummary, judge: Judge) -> None:
    unseen = [name for name, count in summary.per_class.items() if not count]
    if len(unseen) == len(summary.per_class):
        raise EdgedetError(
            f"The teacher found no {' or '.join(unseen)} in {summary.picked:,} frames, at a "
            f"threshold of {judge.filter}.\n`edgedet infer` shows what it calls the objects. "
            "Add those names, as in --classes car=car+bus, or lower --score-thr."
        )
    if not summary.val:
        raise EdgedetError(
            f"Of {summary.picked:,} picked frames, those with objects are too few or too close in "
            "time to split into training and validation. Add a longer video, or more images."
        )
    if unseen:
        log.warning("The teacher found no %s, so training cannot learn it.", " or ".join(unseen))
