"""Scopes in the order in which they are due."""

import heapq
import math


class DueQueue:
    """A heap in which a scope's time can be moved: an outdated entry is dropped when it is met."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def put(self, scope: str, time: float) -> None:
        self._times[scope] = time
        heapq.heappush(self._heap, (time, scope))
        if len(self._heap) > 2 * len(self._times) + 16:
            self._heap = sorted((at, name) for name, at in self._times.items())

    def drop(self, scope: str) -> None:
        self._times.pop(scope, None)

    def time_of(self, scope: str) -> float | None:
        return self._times.get(scope)

    @property
    def first_time(self) -> float:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take(self, now: float) -> tuple[float, str] | None:
        """Remove the scope that has been due for longest, and return its time and its name."""
        if self.first_time > now:
            return None
        time, scope = heapq.heappop(self._heap)
        del self._times[scope]
        return time, scope
