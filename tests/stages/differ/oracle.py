"""What whole snapshots should give, worked out a row at a time, with no block and no digest."""

from collections import Counter

from streams.core.errors import BadRow
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import parse
from streams.core.rows.keys import decode_key, key_of
from streams.core.rows.policy import changed_fields, compiled_policy


class Oracle:
    def __init__(self):
        self.deltas, self.counts, self.quarantined = [], [], []
        self._last = {}

    def poll(self, begin, rows, end_offset):
        """`rows` are pairs of an offset and a row."""
        policy, counts, firsts = compiled_policy(begin.policy), Counter(), {}
        for offset, row in rows:
            key = view = None
            try:
                fields = parse(row)
                key = key_of(fields, begin.scope, begin.key_fields)
                view = policy.view(fields)
            except BadRow:
                pass
            content = row if view is None else policy.fingerprint(view)
            if key in firsts:
                counts["duplicates"] += 1
                if firsts[key] != content:
                    counts["conflicts"] += 1
                    self.quarantined.append(row)
                continue
            if key:
                firsts[key] = content
            last = self._last.get(key)
            before = policy.view_of(last.after.encode()) if last and last.after else None
            if view is None:
                counts["quarantined"] += 1
                self.quarantined.append(row)
            elif before is not None and policy.fingerprint(before) == content:
                counts["unchanged"] += 1
            else:
                fields = [] if before is None else changed_fields(before, view)
                counts[self._emit(begin, key, offset, row.decode(), content.hex(), fields)] += 1
        for key, last in sorted(self._last.items()):
            if last.after and key not in firsts and last.scope == begin.scope:
                counts[self._emit(begin, key, end_offset, None, None, [])] += 1
        self.counts.append(dict(counts))

    def _emit(self, begin, key, offset, after, fingerprint, fields):
        last = self._last.get(key)
        before = last and last.after
        delta = self._last[key] = DeltaRecord(
            feed=begin.feed,
            epoch=begin.epoch,
            scope=begin.scope,
            key=dict(zip(begin.key_fields, decode_key(key)[1], strict=True)),
            op="deleted" if after is None else "changed" if before else "new",
            version=last.version + 1 if last else 1,
            partition=0,
            seq=len(self.deltas) + 1,
            id="",
            before=before,
            after=after,
            changed_fields=fields,
            fingerprint=fingerprint,
            previous_fingerprint=last and last.fingerprint,
            policy_id=compiled_policy(begin.policy).id.hex(),
            poll_id=begin.poll_id,
            polled_at=begin.polled_at,
            source_offset=offset,
        )
        delta.id = delta.expected_id()
        self.deltas.append(delta)
        return delta.op
