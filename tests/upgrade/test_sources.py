"""Where a value is now read differently, a stored feed's unchanged source still emits nothing."""

import datetime

import duckdb
import openpyxl
import pytest
from harness import counts


def write_xml(path, edited):
    prefix = "m" if edited else "net"
    rows = [
        "<id>1</id><title>a</title><m:title>b</m:title><net:price>5</net:price><tag/>",
        "<id of='x'>2</id><m:title>c</m:title><gross:price>5</gross:price><m:tag/>",
        f"<id m:of='x'>3</id><title>d</title><{prefix}:price>5</{prefix}:price>",
    ]
    spaces = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("m", "net", "gross"))
    path.write_text(f"<l {spaces}>{''.join(f'<r>{row}</r>' for row in rows)}</l>")


def write_workbook(path, edited):
    book = openpyxl.Workbook()
    book.active.append(["id", "price", "built"])
    for number, year in enumerate((1700, 2001, 1878 if edited else 1887), 2):
        book.active.append([2030 + number, 5, datetime.date(year, 3, 4)])
        book.active[f"A{number}"].number_format = "00000"
        book.active[f"B{number}"].number_format = "0.00 DM"
    book.save(path)


def write_parquet(path, edited):
    days = f"CASE id WHEN 0 THEN {int(edited)} ELSE id END"
    query = f"SELECT id, to_days(({days})::INT) span, id::VARIANT odd FROM range(3) rows(id)"
    duckdb.sql(f"COPY ({query}) TO '{path}'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write", "more"),
    [
        ("a.xml", write_xml, 'rows_at = "l.r"'),
        ("a.xlsx", write_workbook, ""),
        ("a.parquet", write_parquet, ""),
    ],
    ids=["xml", "xlsx", "parquet"],
)
def test_only_an_edit_comes_out(unmigrated, last_release, name, write, more):
    project, today = unmigrated, unmigrated.settings
    project.configure(source=f'[source]\ntype = "file"\npath = "{name}"\n{more}\n')
    write(project.folder / name, edited=False)
    project.settings = today | last_release
    assert project.results("run", "--once")[-1]["new"] == 3
    project.settings = today
    assert counts(project.poll()) == counts(project.poll()) == {"unchanged": 3}
    write(project.folder / name, edited=True)
    assert counts(project.poll()) == {"unchanged": 2, "changed": 1}


@pytest.mark.slow
@pytest.mark.parametrize("unmigrated", ["kafka"], indirect=True)
def test_a_move_before_the_first_poll_changes_no_row(unmigrated, last_release):
    project, today = unmigrated, unmigrated.settings
    source = '[source]\ntype = "file"\npath = "a.xlsx"\n'
    project.configure("[topics]\npartitions = 1", source=source)
    write_workbook(project.folder / "a.xlsx", edited=False)
    project.settings = today | last_release
    assert project.results("run", "--once")[-1]["new"] == 3
    project.settings = today
    project.configure("[topics]\npartitions = 2", source=source)
    project.results("feed move")
    assert counts(project.poll()) == {"unchanged": 3}
