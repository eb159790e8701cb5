import json
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest
from harness import counts, json_lines

from streams.admin.compare import Comparison
from streams.core.errors import SettingsError
from streams.core.rows.policy import Policy

OLD = "id,name,price\n1,a,10\n2,b,20\n3,c,30\n"


def compare(folder, old, new, key=(), names=("old.csv", "new.csv"), **options):
    paths = [folder / name for name in names]
    for path, text in zip(paths, (old, new), strict=True):
        path.write_text(text)
    with closing(Comparison(list(map(str, paths)), key, Policy(), {}, **options)) as comparison:
        found = Counter(difference.op for difference in comparison.differences())
        return comparison.key, comparison.summary(found).as_json()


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


def test_a_key_that_no_row_has(tmp_path):
    with pytest.raises(SettingsError, match=r"a\.jsonl: no row has the key.*'code'"):
        compare(tmp_path, '{"id":1}\n', '{"id":1}\n', ("code",), ("a.jsonl", "b.jsonl"))


def test_a_second_process_finds_the_same(tmp_path, monkeypatch):
    old = "id,n\n" + "".join(f"{n},0\n" for n in range(9000))
    new = old.replace("\n7,0\n", "\n7,1\n").replace("\n8500,0\n", "\n")
    alone, sizes = compare(tmp_path, old, new), []
    monkeypatch.setattr(
        "streams.stages.poller.batcher.is_worth_it", lambda n: sizes.append(n) or n > 0
    )
    assert compare(tmp_path, old, new) == alone
    assert len(old) in sizes
    assert counts(alone[1]) == {"changed": 1, "unchanged": 8998, "deleted": 1}
