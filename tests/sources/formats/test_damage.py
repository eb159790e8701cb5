"""A file that is cut at any byte, or has one record damaged, deletes and changes no row.

docs/files.md lists the cases that cannot be told from an edit. `undecidable` is that list.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import shutil
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

# Set it to 100000 to try every case.
CASES = int(os.environ.get("DAMAGE_CASES", 12))
NOTES = ["plain", "a, b;\tc", 'say "hi"', "two\nlines", "Åre", "", "pipe", "12"]
ROWS = [{"id": f"1{n}", "note": note, "price": f"{n}2345"} for n, note in enumerate(NOTES)]


def table(delimiter, line_end):
    writer = csv.DictWriter(
        out := io.StringIO(), ROWS[0], delimiter=delimiter, lineterminator="\r\n"
    )
    writer.writeheader()
    writer.writerows(ROWS)
    return [line.encode() + line_end for line in out.getvalue().split("\r\n")[:-1]]


def as_json(row):
    return json.dumps(row, ensure_ascii=False).encode()


def as_xml(row):
    return "<r id='{id}'><note>{note}</note><price>{price}</price></r>\n".format(**row).encode()


def workbook():
    book = openpyxl.Workbook()
    for cells in [ROWS[0], *map(dict.values, ROWS)]:
        book.active.append(list(cells))
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet():
    rows = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(rows, file := io.BytesIO(), write_page_checksum=True)
    return file.getvalue()


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("rows.csv"), content)
    return file.getvalue()


CSV = table(",", b"\n")
TEXTS = {
    "a.csv": CSV,
    "a.tsv": table("\t", b"\r\n"),
    "a.jsonl": [b"", *(as_json(row) + b"\n" for row in ROWS)],
    "a.json": [b"[", *(as_json(row) + b",\n" for row in ROWS[:-1]), as_json(ROWS[-1]) + b"]"],
    "a.xml": [b"<list>", *map(as_xml, ROWS[:-1]), as_xml(ROWS[-1]) + b"</list>"],
}
BINARIES = {
    "a.xlsx": workbook,
    "a.parquet": parquet,
    "a.csv.gz": lambda: gzip.compress(b"".join(CSV), mtime=0),
    "a.csv.bz2": lambda: bz2.compress(b"".join(CSV)),
    "a.csv.xz": lambda: lzma.compress(b"".join(CSV)),
    "a.zip": lambda: zipped(b"".join(CSV)),
}


def undecidable(name, sound, cut):
    if name not in ("a.csv", "a.tsv", "a.jsonl"):
        return False
    starts = [len(b"".join(TEXTS[name][:count])) for count in range(len(ROWS) + 2)]
    between_rows = cut in starts or (sound[cut - 1 : cut + 1] == b"\r\n")
    return between_rows or (name != "a.jsonl" and cut >= sound.rindex(b"72345"))


def spoiled(name, record):
    """Give ways to break a record's syntax. One that leaves it well formed is an edit."""
    for at in range(len(record.rstrip(b"\r\n"))):
        yield record[:at] + b"\xff" + record[at:]
        yield record[:at] + bytes(512) + record[at:]
    if name.endswith("sv"):
        mark = b"," if name == "a.csv" else b"\t"
        yield record.rstrip(b"\r\n") + mark + b"surplus\n"
        yield b'"' + record
        yield record.replace(mark, mark + b'"', 1)
        yield record.rstrip(b"\r\n")
    else:
        marks = rb'[{}":]' if "json" in name else rb"</|(?<=r)>|'"
        for mark in re.finditer(marks, record.replace(b'\\"', b"__")):
            yield record[: mark.start()] + record[mark.end() :]


def damaged_files(name, sound):
    cuts = [sound[:cut] for cut in range(len(sound)) if not undecidable(name, sound, cut)]
    if name in TEXTS:
        records = TEXTS[name]
        others = [
            b"".join([*records[:at], bad, *records[at + 1 :]])
            for at in range(1, len(records))
            for bad in spoiled(name, records[at])
        ]
    else:
        # Parquet has no checksum of its footer.
        end = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
        places = range(end if name == "a.parquet" else len(sound))
        others = [sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :] for at in places]
    seeded = random.Random(name)
    return [one for some in (cuts, others) for one in seeded.sample(some, min(CASES, len(some)))]


@pytest.mark.parametrize("name", [*TEXTS, *BINARIES])
@pytest.mark.slow
def test_no_row_of_the_sound_file_is_deleted_or_changed(embedded, name):
    path, home, saved = (embedded.folder / step for step in (name, "home", "saved"))
    more = 'rows_at = "list.r"\n' if name == "a.xml" else ""
    key = ["@id"] if name == "a.xml" else ["id"]
    embedded.configure(source=f'[source]\ntype = "file"\npath = "{name}"\n{more}', key=key)
    sound = b"".join(TEXTS[name]) if name in TEXTS else BINARIES[name]()
    path.write_bytes(sound)
    assert embedded.poll()["new"] == len(ROWS)
    shutil.copytree(home, saved)
    wrong = []
    for content in damaged_files(name, sound):
        path.write_bytes(content)
        report = embedded.poll()
        if report["changed"] or report["deleted"]:
            wrong.append(content)
        if report["outcome"] != "failed" or report["rows"]:
            shutil.rmtree(home)
            shutil.copytree(saved, home)
    assert wrong == []
