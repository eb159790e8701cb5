"""What is stored or sent, pinned. If one of these moves, existing feeds break: add a version."""

from hashlib import sha256

import msgspec
import pytest
from confluent_kafka import Message
from stages.differ.partition import PLACE, Partition

from streams.clients.kafka.snapshot_wire import (
    decode_snapshots,
    encode_rows,
    partition_of,
)
from streams.clients.kafka.wire import decode_all, encode_delta
from streams.core.guard.deletes import Sample
from streams.core.protocol.chain import Head, links
from streams.core.protocol.checkpoint import Checkpoint, Entry, Tally, unpack_entry
from streams.core.protocol.digests import live_keys
from streams.core.protocol.messages import Rows, Stamp
from streams.core.protocol.records import Quarantined, Report
from streams.core.rows.keys import encode_key
from streams.core.rows.policy import CompiledPolicy, Policy

AVRO = {
    "delta": (
        "c301ba51d693282e4fe50a73746f636b02000204696402610002040004800132326138613637333831386138"
        "3066636262386630323865376563323861303738653232346134386365306334363666663139643135333561"
        "3334386266663202327b226964223a2261222c2276223a312e35302c2274223a317d02207b226964223a2261"
        "222c2276223a327d020276000280013863663030643063613762326563303363643166346461623239643834"
        "3734626436653135393335323930346662666436356436643239303839626464653063028001623635336563"
        "3764373666353235633464386263376665383234303237366136363232346633326361326161663833393264"
        "6337313935393137346134353634206662323134396537363933633633646240303030303030303030303030"
        "30303030303030303030303030303030303030318ccde7e4ded7a306080000"
    ),
    "report": (
        "c3011fcc6ebc9e74c1d180016161616132376336336461636439343731613761356332646438633762366138"
        "35323638386462393234633835666133643761643036653039303733353533660a73746f636b020002403030"
        "3030303030303030303030303030303030303030303030303030303030310000000002000000020000000020"
        "7b2269676e6f7265223a5b2274225d7d36323032362d30312d30325430333a30343a30352e3030303030365a"
        "36313937302d30312d30315430303a30303a30302e3030303030305a040e0e"
    ),
    "quarantine": (
        "c301258af0e0b79c6a3f80013233356233643261376439646533343130633462663735383431613862363739"
        "38353262343464303236353366383939356339383830613765663561376336370a73746f636b0212736e6170"
        "73686f7473000a40746865206669656c64202769642720697320616273656e74206f72206e756c6c047b7d00"
        "00024030303030303030303030303030303030303030303030303030303030303030310236323032362d3031"
        "2d30325430333a30343a30352e3030303030365a00"
    ),
    "begin": (
        "c30173460c93fdbccf1a0a73746f636b02020469640040303030303030303030303030303030303030303030"
        "30303030303030303030310036323032362d30312d30325430333a30343a30352e3030303030365ad00f207b"
        "2269676e6f7265223a5b2274225d7dd00f000002"
    ),
    "row": (
        "c30151212fe0e2edfe9400000000000000000000000000000001fb2149e7693c63db8cf00d0ca7b2ec03cd1f"
        "4dab29d8474bd6e159352904fbfd65d6d29089bdde0c207b226964223a2261222c2276223a327d"
    ),
    "stamped_row": (
        "c301dec86a3eb0b6f75340303030303030303030303030303030303030303030303030303030303030303100"
        "047b7d020240746865206669656c64202769642720697320616273656e74206f72206e756c6c000000"
    ),
    "end": (
        "c3015ff1ce7061adff5840303030303030303030303030303030303030303030303030303030303030303104"
        "000100"
    ),
}


@pytest.fixture
def partition():
    partition = Partition()
    for rows in ([b'{"id":"a","v":1.50,"t":1}'], [b'{"id":"a","v":2}', b"{}"], []):
        poll_id = partition.begin(Policy(ignore=("t",)))
        for row in rows:
            partition.send(poll_id, [row])
        partition.end(poll_id)
    return partition


def test_a_fingerprint_without_a_policy():
    row = (
        r'{"z": [1.50, 1E2, -0.0, 1e30], "\u00e9": "\u0000\/\t\u007f😀", "😀": {}, "\uffff": true}'
    )
    canonical = '{"z":[1.5,100,0,1e30],"é":"\\u0000/\\t\x7f😀","\uffff":true,"😀":{}}'
    comparer = CompiledPolicy(Policy())
    digest = comparer.id + comparer.fingerprint(comparer.view_of(row.encode()))
    assert digest.hex() == "44136fa355b3678a" + sha256(canonical.encode()).hexdigest()


def test_a_fingerprint_under_a_full_policy():
    comparer = CompiledPolicy(
        Policy(
            ignore=("x",),
            timestamps=("t",),
            numbers=("n", "m"),
            unordered=("l",),
            decimal=",",
            date_order="dmy",
            currency="EUR",
        )
    )
    row = b'{"x":1,"t":"02.01.2026 03:04:05.60 +01:00","n":"1.234,50 EUR","m":"3 USD",'
    row += b'"l":[10,"a",9,null]}'
    canonical = b'{"l":["a",10,9,null],"m":"3 USD","n":1234.5,"t":"2026-01-02T02:04:05.6Z"}'
    digest = comparer.id + comparer.fingerprint(comparer.view_of(row))
    assert digest.hex() == "03b37c6240f021a0" + sha256(canonical).hexdigest()


def test_keys_and_their_partitions():
    keys = [encode_key("", ["a"]), encode_key("", []), encode_key("x", ["é", "7"])]
    assert keys == [b'["","a"]', b'[""]', '["x","é","7"]'.encode()]
    assert [partition_of(key, 12) for key in keys] == [1, 4, 10]
    assert encode_key('"', ["\\/\n\0"]) == rb'["\"","\\/\n\u0000"]'


@pytest.mark.parametrize(
    ("key", "in_java"), [(b"21", -973932308), (b"foobar", -790332482), (b"abc", 479470107)]
)
def test_murmur2_is_that_of_kafkas_java_client(key, in_java):
    assert partition_of(key, 1021) == (in_java & 0x7FFFFFFF) % 1021


def test_ids_and_the_chain(partition):
    output = partition.run()
    assert [delta.id for delta in output.deltas] == [
        "1b24949cb08783a2334a9bfc7933753e1e8ee9bccf609ce536bb7e76beb5d9b6",
        "22a8a673818a80fcbb8f028e7ec28a078e224a48ce0c466ff19d1535a348bff2",
        "4f3290b8da41c5fd5cd4142492cfff9cba4dc0a3554caa33f90a8132242a40de",
    ]
    last = links(Head(), [bytes.fromhex(delta.id) for delta in output.deltas])[-1]
    assert [last.hex(), output.reports[0].id, output.quarantine[0].id] == [
        "4cc1ef5a7d859b93ec12c0e46936e169f617b3dcb5ca0d76281d65e11212faf1",
        "a89fd4df31c2107611b7c596733307bf8210b8a13a4c571172f4f0e0c640e051",
        "235b3d2a7d9de3410c4bf75841a8b679852b44d02653f8995c9880a7ef5a7c67",
    ]


def test_sample_hashes():
    sample = Sample()
    sample.add_keys([b'["","a"]', '["x","é"]'.encode()])
    assert sample.hashes == {0x8A5FD3BF1D916527, 0xE2B8E83B006CCAB6}


def test_released_avro_bytes_are_read_as_they_were_meant(partition):
    output, (begin, sound, keyless, end) = partition.run(), partition.inputs[3:7]
    delta, report, aside, *snapshots = (
        Message("topic", 0, offset, None, bytes.fromhex(text), timestamp=(0, 0))
        for offset, text in enumerate(AVRO.values())
    )
    assert encode_delta(output.deltas[1]) == delta.value()
    assert decode_all(Report, PLACE, [report])[0] == [output.reports[1]]
    assert decode_all(Quarantined, PLACE, [aside])[0] == output.quarantine
    sound.keys = [b""]
    assert list(decode_snapshots(PLACE, snapshots)) == [begin, sound, keyless, end]


def test_a_blocks_bytes():
    rows = Rows("p", [b"k", b""], [b"{}", b"a\nb"], {1: Stamp(kind="invalid", reason="r", line=2)})
    assert [value.hex() for value in encode_rows(rows, cursor=False)] == [
        "c301f4de20d4001cca44040270067b7d0a02023106610a6200020200020202720204000000b1216173"
    ]


def test_stored_state_can_be_read():
    assert unpack_entry(b"\x94\x02\xc4\x01f\xc4\x02{}\xc0") == Entry(2, b"f", b"{}", None)
    segment = b'policy!!["","a"]\n["","b"]\0' + bytes(20) + b"d" * 20
    assert list(live_keys([segment])) == [[b'["","b"]']]
    text = b'{"offset":4,"seq":3,"resume":2,"deltas_offset":1,"tallies":{"p":[5,6,7]}}'
    assert msgspec.json.decode(text, type=Checkpoint) == Checkpoint(
        offset=4, seq=3, resume=2, deltas_offset=1, tallies={"p": Tally(5, 6, 7)}
    )
