"""The second pass: runs the picked frames through the teacher, into the journal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from edgedet.label.classes import Judge
from edgedet.label.journal import Journal, Pick
from edgedet.media.frames import Frame, Prepare
from edgedet.pipeline.protocols import DetectionStage, FrameResult, Sink
from edgedet.pipeline.runner import Pipeline


def ask_teacher(
    journal: Journal, teacher: DetectionStage, judge: Judge, report: Callable[[int], None]
) -> None:
    """Label the picks that have no answer yet. `report` is told how many have one."""
    answered = journal.answers(judge.classes)
    waiting = [pick for pick in journal.picks() if pick.number not in answered]
    sink = _AnswerSink(journal, judge, report, done=len(answered))
    Pipeline(_StoredFrames(journal, waiting), teacher, [sink]).run()


class _StoredFrames:
    """A `FrameSource` of picks. A frame's index is its pick's number."""

    complete = True

    def __init__(self, journal: Journal, picks: Sequence[Pick]) -> None:
        self._journal = journal
        self._numbers = [pick.number for pick in picks]
        self.frame_count = len(picks)

    def read(self, size: int, prepare: Prepare) -> Iterator[list[Frame]]:
        for start in range(0, len(self._numbers), size):
            numbers = self._numbers[start : start + size]
            frames = [Frame(self._journal.image(n), n, 0.0, "picks") for n in numbers]
            for frame in frames:
                prepare(frame)
            yield frames


class _AnswerSink(Sink):
    def __init__(
        self, journal: Journal, judge: Judge, report: Callable[[int], None], *, done: int
    ) -> None:
        self._journal = journal
        self._judge = judge
        self._report = report
        self._done = done

    def write(self, result: FrameResult) -> None:
        frame = result.frame
        self._journal.answer(frame.index, self._judge(result.detections, frame.height, frame.width))
        self._done += 1
        self._report(self._done)
