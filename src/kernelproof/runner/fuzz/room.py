"""Hand a search's problems to its workers only as memory allows, so that no worker has to wait for another."""

from collections.abc import Callable, Iterable

from kernelproof.runner.prober import Prober, Question

_FOR_CHECKS = 3 / 4  # Of the free memory. The rest is for the workers' libraries, and for what their allocators keep.
_MOST_FOR_ONE = 3 / 4  # Of that part. A check that counted for more would never find room among the small ones.


class Room:
    """The questions that no worker has been given, and the memory that those of the workers may take.

    A worker checks one problem at a time, so only the largest of its questions counts.
    """

    def __init__(self, free_bytes: int) -> None:
        self._bytes = _FOR_CHECKS * free_bytes
        self._waiting: list[Question] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, questions: Iterable[Question]) -> None:
        self._waiting += questions

    def drop(self, is_unwanted: Callable[[Question], bool]) -> list[Question]:
        """Remove and return some of the questions."""
        dropped = list(filter(is_unwanted, self._waiting))
        self._waiting = [each for each in self._waiting if each not in dropped]
        return dropped

    def take_beside(self, others: Iterable[Prober]) -> Question | None:
        """Remove and return the oldest question that fits beside those of the other workers, if there is one."""
        if not self._waiting:
            return None
        left_bytes = self._bytes - sum(max(map(self._counted, each.open_questions), default=0) for each in others)
        question = next((each for each in self._waiting if self._counted(each) <= left_bytes), None)
        if question is not None:
            self._waiting.remove(question)
        return question

    def _counted(self, question: Question) -> float:
        return min(question.reserved_bytes, _MOST_FOR_ONE * self._bytes)
