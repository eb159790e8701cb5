"""Proofs against a head: that it covers some entries, or that it extends an earlier head."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol import chain
from streams.core.protocol.chain import content_flaw
from streams.core.protocol.records import ERASURE_POLL, PartitionId
from streams.store.audit import archive
from streams.store.audit.heads import ChainEnd, Heads, Tree, read_file
from streams.store.audit.verify import Break, Verification
from streams.store.db.database import Database
from streams.store.ledger import lineage, timeline
from streams.store.ledger.epochs import Epoch

_FILE_BYTES_MAX = 256 << 20


class Inclusion(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    entry: archive.Line
    path: list[str]


class Consistency(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    epoch: int
    partition: int
    path: list[str]


class Proof(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A proof file. It has `entries` for one key's history, or `chains` for two heads."""

    format: Literal[1]
    feed: str
    entries: list[Inclusion] = []
    chains: list[Consistency] = []


def prove_key(
    database: Database, epoch: Epoch, scope: str, key: dict[str, str], heads: Heads
) -> Proof:
    """Prove one key's entries up to a head, each by its path to the Merkle root."""
    ends, proven = _ends(heads, epoch.feed), []
    for one_epoch in lineage.of(database, epoch):
        partition, seqs = timeline.seqs_of_key(database, one_epoch, scope, key)
        partition_id = one_epoch.partition_id(partition)
        end = ends.get(partition_id)
        if end and (seqs := [seq for seq in seqs if seq <= end.seq]):
            tree = _tree(database, partition_id, end)
            for entry in timeline.at_seqs(database, partition_id, seqs):
                path = chain.inclusion_path(entry.delta.seq - 1, end.seq, tree.subtree)
                proven.append(Inclusion(archive.line(entry), _hex(path)))
    if not proven:
        raise StreamsError(
            f"the head covers no entry for {list(key.values())} in epoch {epoch.number}: check "
            "the key, or take a new head"
        )
    return _checked(Proof(format=1, feed=epoch.feed, entries=proven), [heads])


def prove_extension(database: Database, feed: str, earlier: Heads, later: Heads) -> Proof:
    """Prove that each chain of the later head begins with the earlier head's."""
    ends, chains = _ends(later, feed), []
    for partition, old in _ends(earlier, feed).items():
        if partition not in ends or ends[partition].seq < old.seq:
            raise SettingsError("the first head has entries that the second lacks: swap them")
        tree = _tree(database, partition, ends[partition])
        path = chain.consistency_path(old.seq, ends[partition].seq, tree.subtree)
        chains.append(Consistency(partition.epoch, partition.number, _hex(path)))
    return _checked(Proof(format=1, feed=feed, chains=chains), [earlier, later])


def read(path: Path) -> Proof:
    return read_file(path, Proof, "ledger prove", _FILE_BYTES_MAX)


def check(proof: Proof, kept: Sequence[Heads]) -> Verification:
    """Check a proof without a database: entries against one head, or chains against two."""
    if bool(proof.entries) == bool(proof.chains):
        raise StreamsError("the proof is empty, or of two kinds at once")
    if len(kept) != (1 if proof.entries else 2):
        wanted = "once, with its head" if proof.entries else "twice: the earlier, then the later"
        raise SettingsError(f"this proof needs --head {wanted}")
    ends = [_ends(heads, proof.feed) for heads in kept]
    breaks = list(_check_entries(proof, *ends) if proof.entries else _check_chains(proof, *ends))
    sound = len(proof.entries) or sum(end.seq for end in ends[0].values())
    return Verification(feed=proof.feed, entries=0 if breaks else sound, breaks=breaks)


def _check_entries(proof: Proof, ends: dict[PartitionId, ChainEnd]) -> Iterator[Break]:
    last = proof.entries[0].entry
    for version, item in enumerate(proof.entries, 1):
        line = item.entry
        end = ends.get(PartitionId.of(line))
        reason = content_flaw(archive.entry(line))
        follows = line.before_sha256 == last.after_sha256 or line.poll_id.startswith(ERASURE_POLL)
        was_moved = line.epoch > last.epoch and follows
        if (line.scope, line.key) != (last.scope, last.key) or not (
            line.epoch == last.epoch or was_moved
        ):
            reason = "it is an entry of another key"
        elif line.version != version:
            reason = f"version {version} of the key is left out"
        elif not reason and not (
            end and chain.is_included(_raw(line.id), line.seq - 1, end.seq, _path(item), _root(end))
        ):
            reason = "its proof does not lead to the head's root"
        if reason:
            yield Break(line.epoch, line.partition, line.seq, reason)
            return
        last = line


def _check_chains(
    proof: Proof, earlier: dict[PartitionId, ChainEnd], later: dict[PartitionId, ChainEnd]
) -> Iterator[Break]:
    paths = {
        PartitionId(proof.feed, chain.epoch, chain.partition): _path(chain)
        for chain in proof.chains
    }
    for partition, old in earlier.items():
        new, path = later.get(partition), paths.get(partition, [])
        if not (new and chain.is_consistent(old.seq, _root(old), new.seq, _root(new), path)):
            reason = "the later head is not proven to extend the earlier one"
            yield Break(partition.epoch, partition.number, old.seq, reason)


def _checked(proof: Proof, kept: list[Heads]) -> Proof:
    if breaks := check(proof, kept).breaks:
        raise StreamsError(f"{breaks[0]}. Run `streams ledger verify` with this head")
    return proof


def _ends(heads: Heads, feed: str) -> dict[PartitionId, ChainEnd]:
    if heads.format == 1:
        raise SettingsError("this head is of format 1, which has no Merkle roots: take a new one")
    return heads.ends(feed)


def _tree(database: Database, partition: PartitionId, end: ChainEnd) -> Tree:
    tree = Tree(database, partition, end.seq)
    if tree.root != _root(end):
        raise StreamsError(
            f"partition {partition.number} of {partition.feed} does not have the head's root: run "
            "`streams ledger verify` with this head. If that passes, empty `merkle_blocks`"
        )
    return tree


def _hex(path: list[bytes]) -> list[str]:
    return [node.hex() for node in path]


def _path(item: Inclusion | Consistency) -> list[bytes]:
    return list(map(_raw, item.path))


def _root(end: ChainEnd) -> bytes:
    return _raw(end.root or "")


def _raw(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        return b""
