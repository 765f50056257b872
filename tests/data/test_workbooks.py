import io
import re
import zipfile
from datetime import date, datetime, time, timedelta

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from openpyxl.utils.datetime import MAC_EPOCH

from evomesh.core.errors import Invalid, TooLarge
from evomesh.data.formats.cell_formats import format_number, format_time
from evomesh.data.task_files.documents import read_documents
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.sources import Source

ROWS = [["prompt", "answer"], ["Hi, you", "greeting"], ["Two\nlines", "other"]]
PAIRS = [("Hi, you", "greeting"), ("Two\nlines", "other")]
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


def book(**sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


def saved(workbook):
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def edited(workbook, old, new):
    """With its first sheet's XML as another program would write it."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(workbook))) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("sheet1.xml"):
                content, count = re.subn(old, new, content)
                assert count
            target.writestr(name, content)
    return file.getvalue()


def read(workbook, **options):
    data = workbook if isinstance(workbook, bytes) else saved(workbook)
    return read_tasks(data, TaskFileOptions(**options))


def pairs(workbook, **options):
    return [(row.prompt, row.answer) for row in read(workbook, **options).rows]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (4111111111111111, "General", "4111111111111111"),
        (1e-7, "General", "0.0000001"),
        (-3.5, "@", "-3.5"),
        (True, "General", "TRUE"),
        ("007", "0.00", "007"),
        (7, "00000", "00007"),
        (2.675, "0.00", "2.68"),
        (1234.5, "#,##0", "1,235"),
        (-0.001, "0.00", "0.00"),
        (0.125, "0.0%", "12.5%"),
        (0.5, "#.##", ".5"),
        (1234.5, "0.00E+00", "1.23E+03"),
        (9.999, "0.0E+0", "1.0E+1"),
        (-3.5, "# ?/?", "-3 1/2"),
        (0.5, "?/8", "4/8"),
        (1234567.891, '#,##0,"K"', "1,235K"),
        (1234.5, "#,##0.00\\ [$€-40C]", "1,234.50 €"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-3.5, "#,##0.00;[Red]-#,##0.00", "-3.50"),
        (-3.5, ACCOUNTING, "$(3.50)"),
        (0, ACCOUNTING, "$-"),
        (1, '"yes";;"no"', "yes"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (date(2024, 3, 5), "dd/mm/yyyy", "05/03/2024"),
        (date(2024, 3, 5), "d-mmm-yy", "5-Mar-24"),
        (date(2024, 3, 5), "[$-409]dddd\\,\\ mmmm\\ d\\,\\ yyyy;@", "Tuesday, March 5, 2024"),
        (date(2024, 3, 5), 'yyyy"年"m"月"d"日"', "2024年3月5日"),
        (datetime.fromisoformat("2024-03-05T13:07:09.6"), "YYYY-MM-DD HH:MM:SS", "2024-03-05 13:07:10"),
        (time(0, 5), "h:mm AM/PM", "12:05 AM"),
        (time(0, 1, 2, 340_000), "mm:ss.0", "01:02.3"),
        (timedelta(hours=36, minutes=5), "[h]:mm:ss", "36:05:00"),
    ],
)
def test_a_cell_is_the_text_that_the_sheet_shows(value, code, shown):
    workbook = book(data=[["prompt", "answer"], [value, "a"]])
    workbook["data"]["A2"].number_format = code
    assert pairs(workbook) == [(shown, "a")]


@pytest.mark.parametrize("code", ["mm-dd-yy", "[$-407]d\\.\\ mmmm\\ yyyy", "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy"])
def test_a_date_whose_look_the_file_does_not_hold_is_unambiguous_and_noted(code):
    workbook = book(data=[["prompt", "answer"], ["When?", date(2024, 3, 5)]])
    workbook.epoch = MAC_EPOCH
    workbook["data"]["B2"].number_format = code
    parsed = read(workbook)
    assert parsed.rows[0].answer == "2024-03-05"
    assert any("2024-12-31" in note for note in parsed.notes)


@settings(max_examples=300)
@given(st.text('0#?.,;%/E+-"\\_*[]@ <=5$hmsdy', max_size=9), st.floats(allow_nan=False, allow_infinity=False))
def test_any_format_code_gives_a_text(code, value):
    assert isinstance(format_number(value, code), str)
    assert isinstance(format_time(datetime.fromisoformat("9999-12-31T23:59:59.9"), 1.5, code), str)


def test_a_table_may_lie_anywhere_under_a_title_and_among_formatted_empty_cells():
    workbook = book(data=[["Our tasks"], [], *([None, None, *row] for row in ROWS)])
    sheet = workbook["data"]
    sheet.merge_cells("A1:D1")
    sheet["H900"].number_format = "0.00"
    assert pairs(workbook) == PAIRS


def test_what_pandas_writes_is_read():
    file = io.BytesIO()
    pandas.DataFrame(ROWS[1:], columns=ROWS[0]).to_excel(file)
    assert pairs(file.getvalue()) == PAIRS


def test_a_label_that_is_merged_over_rows_holds_for_each():
    workbook = book(data=[["label", "text"], ["a", "one"], [None, "two"], ["b", "three"]])
    workbook["data"].merge_cells("A2:A3")
    assert pairs(workbook) == [("one", "a"), ("two", "a"), ("three", "b")]


def test_rows_beyond_the_size_that_a_sheet_states_are_read():
    assert pairs(edited(book(data=ROWS), rb'<dimension ref="[^"]*"', b'<dimension ref="A1"')) == PAIRS


def test_a_windows_line_break_in_a_cell_is_a_line_break():
    assert pairs(book(data=[ROWS[0], ["Two_x000D_\nlines", "other"]])) == PAIRS[1:]


def test_a_formula_gives_its_value_and_one_without_a_value_is_refused_only_where_it_is_needed():
    workbook = book(data=[["prompt", "answer", "length"], ["1 + 1", "=1+1", "=LEN(A2)"]])
    assert pairs(edited(workbook, rb"(<f>1\+1</f>)<v ?/?>(</v>)?", rb"\1<v>2</v>")) == [("1 + 1", "2")]
    with pytest.raises(Invalid, match=r"row 2: 'answer' is a formula that was never computed"):
        read(workbook)


def test_an_error_in_a_cell_names_its_row():
    with pytest.raises(Invalid, match="row 4: 'answer' holds the spreadsheet error #N/A"):
        read(book(data=[*ROWS, ["Why?", "#N/A"]]))


def test_the_only_visible_sheet_with_tasks_is_taken():
    workbook = book(readme=[["Labelled in March"]], old=[ROWS[0], ["x", "y"]], data=ROWS, empty=[])
    workbook["old"].sheet_state = "hidden"
    assert pairs(workbook) == PAIRS
    assert "Read from the workbook: 'data'" in read(workbook).notes[0]
    assert pairs(workbook, sheet="OLD") == [("x", "y")]


def test_several_sheets_with_tasks_need_a_choice():
    workbook = book(march=ROWS, april=[ROWS[0], ["x", "y"]])
    with pytest.raises(Invalid, match=r"'march', 'april'\. Choose one with --sheet"):
        read(workbook)
    with pytest.raises(Invalid, match=r"no sheet 'may'\. The sheets are: 'march', 'april'"):
        read(workbook, sheet="may")
    assert pairs(workbook, sheet="april") == [("x", "y")]


def test_sheets_that_are_named_as_splits_are_the_splits():
    rows = read(book(Train=ROWS, Test=[ROWS[0], ["x", "y"]])).rows
    assert [(row.answer, row.split) for row in rows] == [("greeting", "train"), ("other", "train"), ("y", "test")]


def test_a_sheet_without_a_header_takes_the_flag():
    assert pairs(book(data=ROWS[1:]), header="prompt,answer") == PAIRS
    with pytest.raises(Invalid, match="--header"):
        read(book(data=ROWS[1:]))


def test_agents_and_corpora_take_workbooks_too():
    data = saved(book(data=[["city", "text"], ["Oslo", "A city."]]))
    assert read_agent_tasks(data, TaskFileOptions()).rows[0].more["task"] == {"city": "Oslo", "text": "A city."}
    assert read_documents(data, None)[0][0].text == "A city."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(book(data=ROWS))[:-200], "no readable workbook"),
        (edited(book(data=ROWS), rb"</sheetData>", b""), "no readable workbook"),
        (b"PK\3\4" + bytes(50), "no readable workbook"),
        (b"\xd0\xcf\x11\xe0" + bytes(50), "has a password, or is an old .xls"),
        (saved(book(data=[])), "no visible sheet with anything"),
    ],
    ids=["cut", "bad XML", "no zip", "old", "empty"],
)
def test_what_is_no_workbook_is_refused_with_the_cause(data, message):
    with pytest.raises(Invalid, match=message):
        read(data)


def test_the_unpacked_size_counts(monkeypatch):
    monkeypatch.setattr("evomesh.data.task_files.workbooks.MAX_FILE_BYTES", 100_000)
    data = saved(book(data=[ROWS[0], *(["a" * 30_000 + str(number), "b"] for number in range(9))]))
    assert len(data) < 10_000
    with pytest.raises(TooLarge):
        read(data)


@pytest.mark.parametrize("options", [{}, {"decimal_mark": ","}])
@pytest.mark.parametrize(
    ("value", "code", "answer"),
    [(1250, "#,##0", "1250"), (1250, '"$"#,##0_)', "1250"), (1.25, "0.000", "1.25"), (3.142, "General", "3.142")],
)
def test_a_number_cell_has_only_one_reading(value, code, answer, options):
    workbook = book(Tasks=[["prompt", "answer"], ["How much?", value], ["And now?", 7]])
    workbook["Tasks"]["B2"].number_format = code
    assert pairs(workbook, **options) == [("How much?", answer), ("And now?", "7")]


def test_number_cells_have_only_one_reading_in_several_files_too():
    sources = []
    for name, split in (("train.xlsx", None), ("test.xlsx", "test")):
        workbook = book(Tasks=[["prompt", "answer"], [f"How large is {name}?", 2500 if split else 1250]])
        workbook["Tasks"]["B2"].number_format = "#,##0"
        sources.append(Source(data=saved(workbook), name=name, split=split))
    assert [row.answer for row in read_tasks(sources, TaskFileOptions()).rows] == ["1250", "2500"]


@pytest.mark.parametrize(("typed", "mark"), [("1.250", ","), ("1,250", ".")])
def test_a_number_that_is_stored_as_text_is_not_guessed(typed, mark):
    workbook = book(Tasks=[["prompt", "answer"], ["How much?", typed], ["And now?", 7]])
    with pytest.raises(Invalid, match=r"row 2: the answer .* can be read in more than one way"):
        read(workbook)
    assert pairs(workbook, decimal_mark=mark) == [("How much?", "1250"), ("And now?", "7")]
