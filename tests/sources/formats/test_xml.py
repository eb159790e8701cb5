import pytest
from sources.rig import Reply, http_feed, read, read_file

from streams.core.errors import PollFailed
from streams.sources.formats.items import Unreadable

AT = 'rows_at = "l.r"\n'


@pytest.mark.parametrize(
    "data",
    [
        '<l><r id="1"><t>É &amp; B</t><e/></r></l>'.encode(),
        "\n<?xml version='1.0'?>\r\n<l>\n <r id='1'>\n"
        "<e></e><t>\n <![CDATA[É & B]]>\n</t></r></l>".encode(),
        b'<a:l xmlns:a="u"><!-- c --><a:r xmlns="v" a:id="1"><t>&#201; &amp; B</t><e/></a:r></a:l>',
        '<?xml version="1.0" encoding="latin1"?><l><r id="1"><t>É &amp; B</t><e/></r></l>'.encode(
            "latin1"
        ),
        '\ufeff<?xml version="1.0" encoding="latin1"?><l><r id="1"><t>É &amp; B</t><e/></r></l>',
        '<!DOCTYPE l SYSTEM "l.dtd"><l><r id="1"><t>É &amp; B</t><e/></r></l>'.encode("utf-16"),
    ],
)
def test_every_way_to_write_gives_the_same_row(tmp_path, data):
    assert read_file(tmp_path, "a.xml", data, AT).rows == [{"@id": "1", "t": "É & B", "e": ""}]


def test_lists_attributes_and_mixed_content(tmp_path):
    text = """<l><r><one>a</one><two>a</two><two x="y">b</two><in><tag>t</tag></in>
        <p cur="EUR">5</p><n xsi:nil="true"/><m>a <b>x</b> c</m><link href="h"/></r></l>"""
    assert read_file(tmp_path, "a.xml", text, AT + 'lists = ["one", "in.tag"]').rows == [
        {
            "one": ["a"],
            "two": ["a", {"@x": "y", "#text": "b"}],
            "in": {"tag": ["t"]},
            "p": "5",
            "p.@cur": "EUR",
            "n": None,
            "m": "a <b>x</b> c",
            "link": {"@href": "h"},
        }
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.rss", "<rss><channel><title>T</title><item><id>1</id></item></channel></rss>"),
        ("a.atom", '<feed xmlns="urn:atom"><id>0</id><entry><id>1</id></entry></feed>'),
        ("a.xml", "<rdf:RDF><channel/><item><id>1</id></item></rdf:RDF>"),
    ],
)
def test_news_feeds_need_no_path(tmp_path, name, text):
    assert read_file(tmp_path, name, text).ids == ["1"]


def test_parents_fields_are_carried_from_before_and_after(tmp_path):
    text = '<l><h id="A"><r n="1"/><city>X</city></h><h id="B"><r n="1"/></h></l>'
    more = 'rows_at = "l.h.r"\ncarry = { hotel = "l.h.@id", city = "l.h.city" }'
    assert read_file(tmp_path, "a.xml", text, more).rows == [
        {"@n": "1", "hotel": "A", "city": "X"},
        {"@n": "1", "hotel": "B"},
    ]


def test_pages(tmp_path, server):
    kind = {"Content-Type": "application/xml"}
    server.on("/rows", Reply(b'<l total="2"><r><id>1</id></r><next>b</next></l>', headers=kind))
    server.on("/rows?cursor=b", Reply(b'<l total="2"><r><id>2</id></r></l>', headers=kind))
    more = AT + 'paging = { type = "cursor", next_at = "l.next", total_at = "l.@total" }'
    assert read(http_feed(tmp_path, server, more)).ids == ["1", "2"]


def test_an_empty_list_and_a_row_nested_too_deep(tmp_path):
    assert read_file(tmp_path, "a.xml", "<l><count>0</count></l>", AT).rows == []
    text = f"<l>\n<r>{'<a>' * 5000}{'</a>' * 5000}</r><r><id>2</id></r></l>"
    poll = read_file(tmp_path, "a.xml", text, AT)
    assert (poll.ids, [bad.line for bad in poll.of(Unreadable)]) == (["2"], [2])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('<!DOCTYPE l [<!ENTITY a "aa">]><l><r>&a;</r></l>', "&a; is not expanded"),
        ('<!DOCTYPE l [<!ENTITY a SYSTEM "feed.toml">]><l><r>&a;</r></l>', "&a; is not expanded"),
        ('<!DOCTYPE l SYSTEM "l.dtd"><l><r>&nbsp;</r></l>', "&nbsp; is not expanded"),
        ("<l><r><id>1</id></r>", "cut short"),
        ("", "cut short"),
        ("<:/>", "no `l.r`"),
        ("<l><row/><row/></l>", 'no `l.r`.*"l.row"'),
        ("<html><body>Sign in</body></html>", "no `l.r`"),
        ("<s:Envelope><s:Body><s:Fault><faultstring>busy</faultstring>", "SOAP fault: busy"),
        ('<?xml version="1.0" encoding="shift_jis"?><l/>', "`encoding`"),
    ],
)
def test_a_document_that_cannot_be_read(tmp_path, text, says):
    with pytest.raises(PollFailed, match=says):
        read_file(tmp_path, "a.xml", text, AT)
