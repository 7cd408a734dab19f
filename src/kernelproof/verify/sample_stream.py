"""The samples of a check, one after another. On a GPU, the next is prepared while a kernel runs on the one before."""

import traceback
from collections.abc import Iterator

from kernelproof.numerics.arrays import Arrays
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.sample import Call, LeftOut, Sample, Sampling


class SampleStream:
    """Iterates over an operation's samples.

    Attributes:
        calls: Those of the samples so far, the current one last.
        left_out: The kinds of data that get no sample. It is complete once the samples have run out.
        previous: The sample before the current one.
        ordinary: With `keeps_two`, the first sample of the accuracy pass.
        other: With `keeps_two`, the first sample beside that one.
    """

    def __init__(self, problem: Problem, xp: Arrays, sampling: Sampling, *, keeps_two: bool = False) -> None:
        self.calls: list[Call] = []
        self.left_out: list[LeftOut] = []
        self.previous: Sample | None = None
        self.ordinary: Sample | None = None
        self.other: Sample | None = None
        self._keeps_two = keeps_two
        self._source: Iterator[Sample | LeftOut] = problem.op.samples(problem, xp, sampling)
        self._looks_ahead = xp.is_gpu
        self._prepared: list[Sample | None] = []  # At most one. None is the end.
        self._trouble: list[Exception] = []  # At most one, which stands for the next sample.

    def __iter__(self) -> Iterator[Sample]:
        while (sample := self._prepared.pop() if self._prepared else self._next()) is not None:
            self.calls.append(sample.call)
            if self._keeps_two and self.ordinary is None and sample.call.kind is Pass.ACCURACY:
                self.ordinary = sample
            elif self._keeps_two and self.other is None:
                self.other = sample
            yield sample
            self.previous = sample

    def prepare_next(self) -> None:
        """Queue the drawing and solving of the next sample. Trouble with that is raised when its turn comes."""
        if self._looks_ahead and not (self._prepared or self._trouble):
            try:
                self._prepared.append(self._next())
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the tables that may have filled the GPU.
                self._trouble.append(error)

    def _next(self) -> Sample | None:
        if self._trouble:
            raise self._trouble.pop()  # In a variable, it would keep this check's memory until a garbage collection.
        for item in self._source:
            if isinstance(item, Sample):
                return item
            self.left_out.append(item)
        return None
