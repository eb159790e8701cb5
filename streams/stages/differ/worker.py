"""One partition's differ, and the order of its effects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec.structs import replace

from streams.core.protocol.checkpoint import Checkpoint, Step
from streams.core.protocol.delta_batch import DeltaBatch
from streams.core.protocol.messages import Input
from streams.core.protocol.records import PartitionId, Quarantined, Report
from streams.stages.differ.differ import Differ
from streams.stages.differ.recovery import StateStore


class Publisher(Protocol):
    """One partition of a feed's output topics. Each call returns once it is acknowledged."""

    def atomically(self) -> AbstractContextManager[object]:
        """A Kafka transaction, where the feed asks for those."""

    def publish_quarantine(self, records: Sequence[Quarantined]) -> None: ...

    def publish_deltas(self, batches: Sequence[DeltaBatch]) -> int:
        """Returns the offset that follows the last delta."""

    def publish_report(self, report: Report) -> None: ...


class PartitionWorker:
    """Handles a recovered partition from `checkpoint.resume` on. After a failure, recover again."""

    def __init__(
        self,
        partition: PartitionId,
        store: StateStore,
        publisher: Publisher,
        checkpoint: Checkpoint,
        dict_keys_max: int,
    ) -> None:
        self.checkpoint = checkpoint
        self._store = store
        self._publisher = publisher
        self._differ = Differ(partition, store, checkpoint, dict_keys_max)

    def give_up_below(self, first_offset: int, now_ms: int) -> Report | None:
        """Report as lost the snapshots that are still needed, and that retention has removed."""
        if self.checkpoint.resume >= first_offset:
            return None
        step = self._differ.lose(first_offset, now_ms)
        self._make_effects(step)
        return step.report

    def handle(self, inputs: Iterable[Input]) -> Iterator[Step]:
        """Yield each step once its effects are made. Commit `checkpoint.offset` after that."""
        for step in self._differ.steps(inputs):
            self._make_effects(step)
            yield step

    def _make_effects(self, step: Step) -> None:
        """Publish, and then store: state that ran ahead of the output would lose changes."""
        deltas_offset = self._publish(step)
        step.checkpoint = replace(
            step.checkpoint, deltas_offset=deltas_offset, inherited=self.checkpoint.inherited
        )
        self._store_state(step)

    def _publish(self, step: Step) -> int:
        """Recovery skips all that precedes a published delta or report, so those go last."""
        publisher, deltas_offset = self._publisher, self.checkpoint.deltas_offset
        if step.quarantine or step.batches or step.report:
            with publisher.atomically():
                if step.quarantine:
                    publisher.publish_quarantine(step.quarantine)
                if step.batches:
                    deltas_offset = publisher.publish_deltas(step.batches)
                if step.report:
                    publisher.publish_report(step.report)
        return deltas_offset

    def _store_state(self, step: Step) -> None:
        self._store.write(step)
        self.checkpoint = step.checkpoint
