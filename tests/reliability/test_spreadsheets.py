import pytest

from gateway.tools.input_files import BadInput
from gateway.tools.reliability.compare import compare
from gateway.tools.reliability.readers import read_side
from tests.reliability.records import run, saved

WRITES = [
    ("refund", {"order_id": "A-7", "amount": 1234.5, "urgent": True}),
    ("send_mail", {"to": {"name": "Zoë"}, "copies": ["ann", "bob"], "subject": ""}),
]
CLEAN = 'tool,order_id,amount,urgent,to.name,copies\nrefund,A-7,1234.5,true,,\nsend_mail,,,,Zoë,"[""ann"",""bob""]"\n'
SEMICOLONS = (
    'tool;order_id;amount;urgent;to.name;copies\nrefund;A-7;1234,5;TRUE;;\nsend_mail;;;;Zoë;"[""ann"",""bob""]"\n'
)


@pytest.fixture
def compared(tmp_path):
    def compared(saved_as, writes=WRITES, decimal=None, ignore=()):
        (path := tmp_path / "person.csv").write_bytes(saved_as.encode() if isinstance(saved_as, str) else saved_as)
        return compare(
            read_side(saved(tmp_path / "run.jsonl", run(end=[], writes=writes))), read_side(path, decimal), ignore
        )

    return compared


FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 and tabs": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons and a decimal comma": SEMICOLONS,
    "titles and empty rows": "sep=;\nWhat we did, in May;;\n;;;\n" + SEMICOLONS.replace("\n", "\n;;;;;\n\n"),
    "other letter case": CLEAN.replace("tool,order_id", " Tool ,Order ID").replace("send_mail", "SEND MAIL"),
    "thousands": SEMICOLONS.replace("1234,5", "1.234,50"),
    "number as text": CLEAN.replace("1234.5", "'1234.50"),
    "number as a formula": CLEAN.replace("1234.5", '"=""1234.5"""'),
    "a list in columns": CLEAN.replace("copies", "copies.0,copies.1").replace('"[""ann"",""bob""]"', "ann,bob"),
    "decomposed letters": CLEAN.replace("ë", "e\u0308"),
    "arguments as JSON": 'tool,args,amount\nrefund,"{""order_id"": ""A-7"", ""urgent"": true}",1234.5\n'
    'send_mail,"{""to"": {""name"": ""Zoë""}, ""copies"": [""ann"", ""bob""], ""subject"": """"}",\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_file_from_a_spreadsheet_compares_like_a_clean_one(compared, form):
    wrong = [("refund", WRITES[0][1] | {"amount": 12345}), WRITES[1]]

    assert (compared(FORMS[form])["outcome"], compared(FORMS[form])["matched"]) == ("same", 2)
    assert [it["argument"] for it in compared(FORMS[form], wrong)["differing"][0]["arguments"]] == ["amount"]


@pytest.mark.parametrize(
    ("saved_as", "cause"),
    [
        (CLEAN.encode("cp1252"), ":3: this line is not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        ("", "is empty"),
        (CLEAN.replace("tool", "action"), 'heading "tool"'),
        (CLEAN.replace("urgent", "Amount"), "two columns"),
        (CLEAN.replace("1234.5", "1234,5"), ":2: this row has 7 cells"),
        (CLEAN + ",,1234.5,,,\n", ":4: this row names no tool"),
        (f"```csv\n{CLEAN}```\n", ":5: this line is a Markdown fence"),
        (CLEAN + 'refund,"A-8\n', ":4: not valid CSV"),
        (SEMICOLONS.replace("1234,5", "1.234"), "may be 1.234 or 1234"),
        (CLEAN.replace("1234.5", '"1,234"'), "may be 1.234 or 1234"),
        ("tool,args\nrefund,{\u201cid\u201d: 1}", "curly"),
        (CLEAN + "Total,,1234.5,,,\n", ":4: this is a row of totals"),
        ("tool,step,after\nrefund,b,a", 'the step "a"'),
    ],
)
def test_file_that_cannot_be_read_for_sure_names_the_cause(compared, saved_as, cause):
    with pytest.raises(BadInput, match=cause):
        compared(saved_as)


def test_decimal_option_settles_a_number_with_two_readings(compared):
    outcomes = [compared("tool;sum\npay;1.234", [("pay", {"sum": 1234})], mark)["outcome"] for mark in ",."]

    assert outcomes == ["same", "wrong_end_state"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [("7", "007"), ("20/05/2026", "2026-05-20"), ("1.23457E+11", 123456789012), ("$12.50", 12.5), ("[masked]", "x")],
)
def test_value_that_a_spreadsheet_may_have_changed_is_neither_equal_nor_different(compared, cell, value):
    found = compared(f"tool,it\npay,{cell}", [("pay", {"it": value})])

    assert found["outcome"] == "cannot_tell" and found["not_compared"][0]["arguments"][0]["why"]


def test_column_of_remarks_is_named_and_can_be_ignored(compared):
    text, writes = "tool,sum,My notes\npay,5,by phone", [("pay", {"sum": 5})]

    assert '"My notes"' in compared(text, writes)["notes"][-1]
    assert compared(text, writes, ignore=["my notes"])["outcome"] == "same"


def test_writes_pair_up_in_any_order_and_a_repeat_is_unnecessary(compared):
    rows = "".join(f"pay,{it},EUR\n" for it in range(300))
    found = compared("tool,id,unit\n" + rows, [("pay", {"id": it, "unit": "EUR"}) for it in [*range(299, -1, -1), 5]])

    assert (found["outcome"], found["matched"]) == ("unnecessary_operations", 300)


def test_misspelt_tool_is_missing_and_the_slip_is_named(compared):
    found = compared("tool,sum\nrefnd,5", [("refund", {"sum": 5})])

    assert len(found["missing"]) == 1 and 'a slip for "refund"' in found["notes"][-1]


def test_writes_with_a_masked_value_pair_up_by_their_other_values_however_far_apart(compared):
    rows = "".join(f"pay,{it},EUR,4242\n" for it in range(80))
    writes = [("pay", {"id": it, "unit": "EUR", "card": "[masked]"}) for it in range(79, -1, -1)]

    found = compared("tool,id,unit,card\n" + rows, writes)

    assert (found["outcome"], len(found["not_compared"])) == ("cannot_tell", 80)
