"""What the poller remembers of a file, so that damage does not pass for a change."""

import pytest
from harness import counts


def poller(project, name="a.csv", more=""):
    project.configure(source=f'[source]\ntype = "file"\npath = "{name}"\n{more}')

    def poll(text, **options):
        (project.folder / name).write_text(text)
        return project.poll(**options)

    return poll


def test_a_file_cut_inside_a_last_cell(project):
    poll, whole = poller(project), "id,price\n1,12345\n2,12345\n3,12345\n"
    poll(whole)
    report = poll(whole[:-12])
    assert counts(report) == {"unchanged": 1, "quarantined": 1, "missing": 1}
    assert "was cut" in report["reasons"][0]
    assert counts(poll(whole[:-1])) == {"unchanged": 3}


def test_json_lines_that_are_cut_just_before_a_line_end(embedded):
    poll = poller(embedded, "a.jsonl")
    poll('{"id":1}\n{"id":2}\n{"id":3}\n')
    assert counts(poll('{"id":1}\n{"id":2}')) == {"unchanged": 1, "quarantined": 1, "missing": 1}
    assert counts(poll('{"id":1}\n{"id":2}\n{"id":3}')) == {"unchanged": 3}


def test_an_export_that_ends_in_an_error_message_deletes_nothing_but_a_trailer_may(embedded):
    poll = poller(embedded)
    poll("id,v\n1,a\n2,b\nMade at 09:00\n")
    report = poll("id,v\n1,a\nERROR: connection lost\n")
    assert counts(report) == {"unchanged": 1, "quarantined": 1, "missing": 1}
    report = poll("id,v\n1,a\nMade at 10:00\n")
    assert counts(report) == {"unchanged": 1, "quarantined": 1, "deleted": 1}


def test_joined_files_whose_columns_are_in_another_order_change_nothing(embedded):
    poll = poller(embedded)
    poll("id,v,w\n1,a,b\n2,a,b\n")
    report = poll("id,v,w\n1,a,b\nid,w,v\n2,b,a\n")
    assert (report["outcome"], report["changed"], report["new"]) == ("failed", 0, 0)


def test_a_cut_that_the_sample_of_a_large_file_would_miss(embedded, monkeypatch):
    monkeypatch.setattr("streams.core.guard.deletes.SAMPLE_KEYS_MAX", 1)
    poll, whole = poller(embedded), "id,v\n" + "".join(f"{n},12345\n" for n in range(300))
    poll(whole)
    assert counts(poll(whole[:-13])) == {"unchanged": 298, "quarantined": 1, "missing": 1}


def test_a_file_that_never_had_a_last_line_end_may_lose_rows(embedded):
    poll = poller(embedded)
    poll("id,v\n1,a\n2,b\n3,c")
    assert counts(poll("id,v\n1,a\n2,x")) == {"unchanged": 1, "changed": 1, "deleted": 1}


def test_allow_deletes_accepts_a_last_row_without_a_line_end(embedded):
    poll = poller(embedded)
    poll("id,v\n1,a\n2,b\n")
    assert counts(poll("id,v\n1,x", allow_deletes=True)) == {"changed": 1, "deleted": 1}


@pytest.mark.parametrize(("first", "second"), [("3,c,x", "2,b,x"), (",c", ",b")])
def test_one_row_is_fixed_while_another_breaks(embedded, first, second):
    poll = poller(embedded)
    poll(f"id,v\n2,b\n{first}\n4,d\n")
    report = poll(f"id,v\n{second}\n3,c\n4,d\n")
    assert counts(report) == {"new": 1, "unchanged": 1, "quarantined": 1, "missing": 1}


@pytest.mark.parametrize(
    ("more", "first", "second"),
    [("", ",a,3", ",a,2"), ('[policy]\nonly = ["v"]', ",c,1", ",b,1")],
)
def test_a_last_row_without_a_key_is_no_footer(embedded, more, first, second):
    poll = poller(embedded, more=more)
    poll(f"id,name,v\n2{second}\n{first}\n")
    report = poll(f"id,name,v\n3{first}\n{second}\n")
    assert counts(report) == {"new": 1, "quarantined": 1, "missing": 1}


@pytest.mark.parametrize("footer", ["Total,,{}", ",Total,{}", ",,{}"])
def test_totals_that_change_do_not_block_deletes(embedded, footer):
    poll = poller(embedded)
    poll(f"id,name,n\n1,a,5\n2,b,7\n{footer.format(12)}\n")
    report = poll(f"id,name,n\n1,a,5\n{footer.format(5)}\n")
    assert counts(report) == {"unchanged": 1, "quarantined": 1, "deleted": 1}


def test_more_unreadable_records_than_are_remembered(embedded, monkeypatch):
    monkeypatch.setattr("streams.core.guard.deletes.RECORDS_MAX", 1)
    poll = poller(embedded)
    poll("id,v\n1,a\n2,a\n3,a\n8,a,x\n9,a,x\n")
    assert poll("id,v\n1,a\n2,a\n8,a,x\n9,a,x\n")["deleted"] == 1
    assert poll("id,v\n1,a\n2,a,x\n8,a,x\n")["deleted"] == 0


def test_columns_keep_the_spelling_first_seen(embedded):
    poll = poller(embedded)
    poll("id,Agency name\n1,a\n")
    assert counts(poll("ID,AGENCY  NAME \n1,a\n2,b\n")) == {"unchanged": 1, "new": 1}
    assert embedded.ledger()[-1].after == '{"id":"2","Agency name":"b"}'
    embedded.call("reconcile")


def test_a_compared_field_that_no_row_has_any_more(embedded):
    embedded.configure('[policy]\nonly = ["rate.net", "units", "never"]')
    rows = [{"id": n, "units": 1} for n in range(12_000)]
    embedded.poll([*rows[:2], {"id": "last", "rate": {"net": 5}}])
    report = embedded.poll([*rows, {"id": "last", "price": {"net": 5}}])
    assert (report["outcome"], report["rows"]) == ("failed", 0)
    assert "`rate.net`" in report["reasons"][0]
    late = [{"id": n, "pad": "x" * 2000, "units": 1} for n in range(200)]
    assert embedded.poll([*late, {"id": "last", "rate": {"net": 5}}])["new"] == 198
    assert embedded.poll(late, allow_deletes=True)["outcome"] == "finished"
    assert embedded.poll(late[1:])["deleted"] == 1


def test_text_is_compared_as_it_is_read(embedded):
    poll = poller(embedded, more='[policy]\ntext = ["name"]')
    poll("id,name\n1,Caf\u00e9 Nord\n")
    assert counts(poll("id,name\n1, Cafe\u0301\u00a0\tNord \n")) == {"unchanged": 1}
    assert counts(poll("id,name\n1,caf\u00e9 Nord\n")) == {"changed": 1}


def test_a_row_over_the_limit_is_keyed_without_being_parsed(embedded):
    embedded.configure("[limits]\nrow_bytes = 100", key=["a.id"])
    embedded.poll([{"a": {"id": 1}}])
    # Parsing would refuse this exponent, and the row would have no key.
    report = embedded.poll(['{"n": 1e99999999999, "a": {"id": 1}, "v": "%s"}' % ("x" * 100)])
    assert counts(report) == {"quarantined": 1}


def test_a_sources_message_with_a_lone_surrogate(project):
    module = project.name.replace("-", "_")
    (project.folder / f"{module}.py").write_text('def rows():\n raise OSError("a\\udc80\\0b")')
    project.configure(source=f'[source]\ntype = "python"\nfunction = "{module}:rows"')
    report = project.poll()
    assert report["outcome"] == "failed"
    assert "a\\udc80" in report["reasons"][0]
