import json
import subprocess
import sys
from collections import Counter
from datetime import date
from random import Random

import forked
import openpyxl
import pandas
import polars
import pytest
from harness import counts, json_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import streams
from streams.admin.compare import Comparison
from streams.core.errors import SettingsError
from streams.core.rows.policy import Policy

OLD = "id,name,price\n1,a,10\n2,b,20\n3,c,30\n"


def compare(folder, old, new, key=(), names=("old.csv", "new.csv"), **options):
    paths = [folder / name for name in names]
    for path, text in zip(paths, (old, new), strict=True):
        path.write_text(text)
    comparison = Comparison(list(map(str, paths)), key, Policy(), {}, **options)
    summary = comparison.summary.as_json()
    listed = Counter(difference.op for difference in comparison.differences())
    assert listed == Counter({op: summary[op] for op in ("new", "changed", "deleted")})
    return comparison.key, summary


def test_the_command_prints_each_difference_and_stores_nothing(tmp_path):
    (tmp_path / "a.csv").write_text(OLD)
    (tmp_path / "b.csv").write_text("id,name,price\n4,\x1b[2Jd,40\n1,a,10\n2,b,21\n")

    def run(*flags):
        command = [sys.executable, "-m", "streams", "compare", "a.csv", "b.csv", *flags]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    *rows, report = json_lines(run("--json"))
    assert [(row["op"], row["key"], row["changed_fields"]) for row in rows] == [
        ("new", {"id": "4"}, []),
        ("changed", {"id": "2"}, ["price"]),
        ("deleted", {"id": "3"}, []),
    ]
    assert counts(report) == {"new": 1, "changed": 1, "unchanged": 1, "deleted": 1}
    text = run("--ignore", "price")
    assert "3 rows: 1 new, 0 changed, 2 unchanged, 1 deleted (by id)" in text
    assert "\x1b" not in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    "new",
    [
        OLD,
        "Stock\nPRICE;ID;Name\n30;3;c\n10;1;a\n20;2;b\n",
        "id,name,price\n1,a,10\n",
        "id,name,price\n",
        OLD + "3,c,30\n",
        OLD + "3,c,31\n",
        "id,name,price\n3,c,31\n1,a,10\n3,c,30\n",
        "id,name,price\n1,a,10\n2,b,2",
        "id,name,price\n1,a,10\n2,b,20,x\n",
        OLD.rstrip(),
    ],
)
def test_it_counts_as_two_polls_do(embedded, new):
    embedded.configure(source='[source]\ntype = "file"\npath = "a.csv"')
    for text in (OLD, new):
        (embedded.folder / "a.csv").write_text(text)
        report = embedded.poll(allow_deletes=text.count("\n") == 1)
    assert counts(compare(embedded.folder, OLD, new, ("id",))[1]) == counts(report)


def test_two_formats(tmp_path):
    new = json.dumps([{"name": name, "id": n, "price": f"{n}0"} for n, name in ("1a", "2b")])
    key, report = compare(tmp_path, OLD, new, names=("a.csv", "b.json"))
    assert (key, counts(report)) == (("id",), {"unchanged": 2, "deleted": 1})


def test_a_key_that_is_unique_only_in_the_first_rows(tmp_path):
    lines = [f"{day},S{n},1\n" for day in ("2027-01-01", "2027-01-02") for n in range(3000)]
    old = "date,sku,stock\n" + "".join(lines)
    key, report = compare(tmp_path, old, old.removesuffix("1\n") + "2\n")
    assert (key, counts(report)) == (("date", "sku"), {"unchanged": 5999, "changed": 1})


def test_a_few_rows_do_not_tell_against_an_id(tmp_path):
    key, summary = compare(tmp_path, "id,n,s\n1,5,a\n2,6,b\n", "id,n,s\n1,5,a\n3,6,b\n")
    assert (list(key), summary["new"], summary["deleted"]) == (["id"], 1, 1)


def test_a_key_that_no_row_has(tmp_path):
    with pytest.raises(SettingsError, match=r"a\.jsonl: no row has the key.*'code'"):
        compare(tmp_path, '{"id":1}\n', '{"id":1}\n', ("code",), ("a.jsonl", "b.jsonl"))


CELLS = st.sampled_from(["", "1", "2", "3", '"1"', '"a,b"', '"a\nb"', "x"])
LINES = st.lists(st.lists(CELLS, min_size=2, max_size=4).map(",".join), max_size=6)


@settings(max_examples=120)
@given(LINES, LINES, LINES, st.sampled_from(["a", "b", "ab"]), st.booleans(), st.randoms())
@pytest.mark.slow
def test_taking_out_shared_rows_changes_no_result(
    tmp_path_factory, shared, gone, come, key, ended, random
):
    paths = [tmp_path_factory.getbasetemp() / name for name in ("old.csv", "new.csv")]
    for path, lines in zip(paths, (shared + gone, come + shared), strict=True):
        random.shuffle(lines)
        text = "\n".join(["a,b,c", "0,0,0", *lines])
        path.write_text(text + "\n" * (ended or path is paths[0]))

    def result(**patches):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in patches.items():
                patch.setattr(f"streams.{name}", value)
            comparison = Comparison(paths, tuple(key), Policy(ignore=("c",)), {})
        deltas = [(d.op, d.key, d.before, d.after) for d in comparison.differences()]
        return deltas, comparison.summary

    plain = result(
        **{
            "admin.pairing.Pairing.take_out": lambda self, policy: None,
            "admin.pairing.SharedChecks._check_new": lambda self, check, lines: check(lines),
        }
    )
    assert result() == plain
    assert result(**{"admin.pairing._FEW_ROWS": 0}) == plain


def run(folder, *words, status=0):
    done = forked.streams("compare", *words, cwd=folder, env={})
    assert done.returncode == status, done.stderr
    return done


def test_beside_a_format_that_has_only_text_values_compare_as_text(tmp_path):
    (tmp_path / "a.csv").write_text("id,n,note,at\n1,5,,\n2,1.50,,2026-01-01T01:00+01:00\n")
    rows = [{"id": 1, "n": 5, "note": None}, {"id": 2, "n": 1.5, "at": "2026-01-01T00:00:00Z"}]
    (tmp_path / "b.json").write_text(json.dumps(rows))
    for files in (["a.csv", "b.json", "--key=id"], ["b.json", "a.csv", "--key=id"]):
        changed, report = json_lines(run(tmp_path, *files, "--json").stdout)
        assert (changed["changed_fields"], report["unchanged"]) == (["at", "n"], 1)
        assert "2 unchanged" in run(tmp_path, *files, "--numbers", "n", "--timestamps", "at").stdout
    assert streams.compare([{"id": 1, "n": "5"}], rows[:1], key="id", only="n").changed == 1


def test_a_first_line_that_reads_like_a_row_needs_its_columns(tmp_path):
    (tmp_path / "a.csv").write_text("101,red,5\n102,blue,6\n103,green,7\n")
    (tmp_path / "b.csv").write_text("101,red,8\n102,blue,6\n103,green,7\n")
    assert "--columns" in run(tmp_path, "a.csv", "b.csv", status=2).stderr
    changed, _ = json_lines(run(tmp_path, "a.csv", "b.csv", "--columns", "id,c,n", "--json").stdout)
    assert (changed["key"], changed["changed_fields"]) == ({"id": "101"}, ["n"])


def test_the_sheets_that_were_left_out_are_named(tmp_path):
    for name, titles, last in (
        ("a.xlsx", ["North", "South"], 1),
        ("b.xlsx", ["South", "North"], 2),
    ):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title in titles:
            sheet = book.create_sheet(title)
            for row in (
                ["id", "n"],
                [f"{title}1", 1],
                [f"{title}2", last if title == "South" else 1],
            ):
                sheet.append(row)
        book.save(tmp_path / name)
    text = run(tmp_path, "a.xlsx", "b.xlsx").stdout
    assert "2 unchanged" in text
    assert "only the sheet 'North' was read, not 'South'" in text
    assert "1 changed" in run(tmp_path, "a.xlsx", "b.xlsx", "--sheet", "South").stdout


def test_frames_are_compared_and_come_back_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    day = date(2026, 1, 1)
    old = pandas.DataFrame({"id": [1, 2, 3], "n": [1, None, 3], "day": day, "seen": "mon"})
    new = polars.DataFrame({"id": [2, 3, 4], "n": [None, 4, 5], "day": day, "seen": "tue"})
    changes = streams.compare(old, new, key="id", ignore=["seen"])
    assert (changes.new, changes.changed, changes.deleted, changes.unchanged) == (1, 1, 1, 1)
    assert [(change.op, change.key["id"]) for change in changes] == [
        ("changed", "3"),
        ("new", "4"),
        ("deleted", "1"),
    ]
    frame = polars.DataFrame(changes)
    assert frame.drop("_op", "_changed_fields", "_before").schema == new.schema
    assert pandas.DataFrame.from_arrow(changes)["n"].tolist() == [4, 5, 1]
    twice = streams.compare(iter([{"id": 1}]), [{"id": 1}, {"id": 1, "n": 2}], key="id")
    assert "differ from an earlier one" in repr(twice)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(streams.SettingsError, match="no row has nn, so no change would show"):
        streams.compare(old, new, key="id", only="nn")


@pytest.mark.parametrize("seed", range(12))
def test_edits_across_many_blocks_change_no_result(tmp_path, monkeypatch, seed):
    random = Random(seed)
    old = [f'{n},"a, {n % 7}",{n % 3}' for n in range(600)]
    odd = ['7,"two\nlines",1', '8,"open,1', "9,short", ",,1", "a,b,c", "x y z", "5,\udcff,1", ""]
    for _ in range(random.choice([0, 0, 3])):
        old.insert(random.randrange(600), random.choice(odd + old[:9]))
    new = old[:]
    for _ in range(random.randint(1, 12)):
        at, size = random.randrange(len(new) + 1), random.choice([1, 1, 5, 40, 150])
        new[at : at + size * random.randint(0, 1)] = random.choice(
            [
                [],
                [f"{random.randrange(10**6)},new,1" for _ in range(size)],
                [f"{line}0" for line in new[at : at + size]],
                new[at : at + size][::-1],
                [random.choice(odd + old[:9])],
            ]
        )
    paths = [tmp_path / "old.csv", tmp_path / "new.csv"]
    for path, lines in zip(paths, (old, new), strict=True):
        path.write_text("\n".join(["a,b,c", *lines, ""]), errors="surrogateescape")

    def result():
        comparison = Comparison(paths, ("a",), Policy(), {})
        return [(d.op, d.key, d.before, d.after) for d in comparison.differences()], (
            comparison.summary
        )

    monkeypatch.setattr("streams.sources.formats.content.CHUNK_BYTES", 256)
    monkeypatch.setattr("streams.admin.pairing.WINDOW_BLOCKS", 4)
    monkeypatch.setattr("streams.admin.pairing._FEW_ROWS", random.choice([0, 1000]))
    paired = result()
    monkeypatch.setattr("streams.admin.pairing.Pairing.take_out", lambda self, policy: None)
    monkeypatch.setattr(
        "streams.admin.pairing.SharedChecks._check_new", lambda self, check, lines: check(lines)
    )
    assert paired == result()
