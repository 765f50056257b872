"""Files of tasks as people save them, and the split."""

import gzip
import json
import unicodedata
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from evomesh.core.errors import Invalid
from evomesh.data.splits import TaskSplits, split_named
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.tables import decode
from tests.support.commands import evomesh

TASKS = [("Café, please?", "yes"), ('Say "hi"\nnow', "007"), ("Two; three", "None")]
CSV = 'prompt,answer\n"Café, please?",yes\n"Say ""hi""\nnow",007\nTwo; three,None\n'
HEADER, BODY = CSV.split("\n", 1)
TSV = 'prompt\tanswer\nCafé, please?\tyes\n"Say ""hi""\nnow"\t007\nTwo; three\tNone\n'
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in TASKS]
JSONL = "\n".join(map(json.dumps, ROWS))


def parse(data, **options):
    return read_tasks(data if isinstance(data, bytes) else data.encode(), TaskFileOptions(**options))


def read(data, **options):
    return [(row.prompt, row.answer) for row in parse(data, **options).rows]


SAVED = {
    "plain": CSV,
    "excel, utf-8": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel, ansi": CSV.replace("\n", "\r\n").encode("cp1252"),
    "dos": CSV.replace("\n", "\r\n").encode("cp1252") + b"\x1a",
    "excel, unicode text": TSV.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TSV.encode("utf-16-le"),
    "old mac": CSV.replace("\n", "\r"),
    "python on windows": CSV.replace("\n", "\r\r\n"),
    "decomposed": unicodedata.normalize("NFD", CSV),
    "semicolons": 'sep=;\nQuestion;Answer;\nCafé, please?;yes;\n"Say ""hi""\nnow";="007";\n"Two; three";None;\n;;\n',
    "title": f"Questions, with their answers\nExported: today\n,\n{CSV}\n\n   \n",
    "spaces": ' Prompt , Final Answer\n "Café,\xa0please?" , yes \n"Say ""hi""\nnow", 007\n Two; three, None',
    "index and notes": ',answer,question,notes\n0,yes,"Café, please?",a\n1,007,"Say ""hi""\nnow"\n2,None,Two; three,\n',
    "joined": CSV.replace("Two;", f"\ufeff{HEADER}\nTwo;"),
    "total": f"{CSV}Total,7\n",
    "fenced": f"```csv\n{CSV}```\n",
    "gzip": gzip.compress(CSV.encode()),
    "json lines": JSONL,
    "powershell": json.dumps(ROWS, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "by id": json.dumps(dict(zip("abc", ROWS, strict=True))),
    "columns": json.dumps({"input": [row["prompt"] for row in ROWS], "target": [row["answer"] for row in ROWS]}),
    "pandas": json.dumps({name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "nested": json.dumps([{"problem": p, "solution": "…", "reward_model": {"ground_truth": a}} for p, a in TASKS]),
}


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved_the_tasks_are_the_same(how):
    assert read(SAVED[how]) == TASKS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("answer", ["café", "Zoë", "£5 each", "it\u2019s", "20 °C", "½", "São Paulo"])
def test_one_accent_in_a_file_from_excel_is_read_rightly(encoding, answer):
    text = f"prompt,answer\r\nWhat does the sign say?,{answer}\r\n"
    assert read(text.encode(encoding)) == [("What does the sign say?", answer)]


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("prompt", ["¿Cuánto es {}?", "{} m³", "{}°C", "{} \u00d7 3", "{} ÷ 3", "Quanto è {}?", "£{}"])
def test_western_signs_are_not_taken_for_another_script(prompt, rows):
    text = "prompt,answer\n" + "".join(f"{prompt.format(number)},{number}\n" for number in range(rows))
    decoded, _ = decode(text.encode("cp1252"), None)
    assert decoded == text


@pytest.mark.parametrize("answer", ["Près du marché", "„Größe“", "«\xa0créé\xa0»"])
def test_windows_1252_is_read_with_a_note_that_names_it(answer):
    parsed = parse(f"prompt,answer\nOù est la gare?,{answer}".encode("cp1252"))
    assert [(row.prompt, row.answer) for row in parsed.rows] == [("Où est la gare?", answer.replace("\xa0", " "))]
    assert "it was read as Windows-1252. If 'Où' is wrong" in parsed.notes[0]


@pytest.mark.parametrize("english_rows", [0, 1000])
@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        ("cp1251", "Франция"),
        ("koi8-r", "Франция"),
        ("cp1253", "Γαλλία"),
        ("cp1255", "צרפת"),
        ("cp1256", "فرنسا"),
        ("cp932", "東京です"),
        ("cp949", "프랑스"),
        ("gb18030", "法国"),
        ("big5", "法國首都"),
        ("cp1250", "Šťastný"),
        ("mac-roman", "Genève"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(encoding, answer, english_rows):
    text = "prompt,answer\n" + "Where is the station?,north\n" * english_rows + f"Where?,{answer}\n"
    with pytest.raises(Invalid, match=f"line {english_rows + 2}: the text is not utf-8.*--encoding"):
        decode(text.encode(encoding), None)
    assert decode(text.encode(encoding), encoding) == (text, [])


@pytest.mark.parametrize("word", ["café", "it\u2019s", "5 €", "Γαλλία", "東京"])
@pytest.mark.parametrize("damage", [b"caf\xe9,b\n", b"caf\xc3,b\n", b"a,caf\xc3"], ids=["joined", "byte lost", "cut"])
def test_damaged_utf8_is_refused_with_its_line(word, damage):
    with pytest.raises(Invalid, match="line 3: the text is not utf-8"):
        decode(f"prompt,answer\n{word},a\n".encode() + damage, None)


def test_a_row_of_utf16_in_another_file_is_refused():
    data = b"prompt,answer\n" + b"Where is the station?,north\n" * 100 + "é,a\n".encode("utf-16-le")
    with pytest.raises(Invalid, match="line 102: the text is not utf-8"):
        decode(data, None)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=20))
@example('<meta charset="windows-1252"> é')
@example('<meta charset="koi8-r"> é')
@example("\x1b[0m")
def test_valid_utf8_is_read_as_utf8(answer):
    text = f"q,a\n{answer},1"
    assert decode(text.encode(), None) == (text, [])


def test_a_file_that_is_not_in_the_named_encoding_is_refused():
    with pytest.raises(Invalid, match="line 2: the text is not utf-8"):
        read(SAVED["excel, ansi"], encoding="utf-8")


def test_a_byte_order_mark_overrides_the_encoding_flag():
    assert read(SAVED["excel, utf-8"], encoding="cp1251") == TASKS


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
SAID = {"role": "assistant", "content": "So."}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASKED, "answer": "So."},
        {"messages": [*ASKED, SAID]},
        {"messages": json.dumps([*ASKED, SAID | {"weight": 1}])},
        {"prompt": ASKED, "completion": [SAID]},
        {"system": "Be brief.", "question": "Why?", "answers": {"text": ["So."], "answer_start": [0]}},
        {
            "conversations": [
                {"from": speaker, "value": text}
                for speaker, text in (("system", "Be brief."), ("human", "Why?"), ("gpt", "So."))
            ]
        },
        [*ASKED, SAID],
        {"messages": [*ASKED, SAID], "label": True},
    ],
    ids=range(8),
)
def test_conversations(row):
    assert read(json.dumps(row)) == [(ASKED, "So.")]


@pytest.mark.parametrize(
    ("text", "options", "task"),
    [
        ("instruction,input,output\nAdd.,1 and 2,three", {}, ("Add.\n\n1 and 2", "three")),
        ("question,context,answer\nWho?,Ada won.,Ada", {}, ("Ada won.\n\nWho?", "Ada")),
        ("question,A,B,answer\nWhich?,up,down,B", {}, ("Which?\n\nA. up\nB. down", "B")),
        ("question,option 1,option 2,answer\nWhich?,up,down,2", {}, ("Which?\n\nA. up\nB. down", "B")),
        ('{"question": "Which?", "choices": ["up", "down"], "answer": 0}', {}, ("Which?\n\nA. up\nB. down", "A")),
        ("question,choices,answer\nWhich?,\"['1', '0']\",0", {}, ("Which?\n\n1\n0", "0")),
        ('{"q": "Which?", "choices": {"text": ["up"], "label": ["1"]}, "answer": "1"}', {}, ("Which?\n\nA. up", "A")),
        ("a,b,prompt,answer\n2,3,Sum?,5", {}, ("Sum?", "5")),
        ("prompt,input,output\nMood?,great,good", {}, ("Mood?\n\ngreat", "good")),
        ("text,question,answer\nAda won.,Who?,Ada", {}, ("Ada won.\n\nWho?", "Ada")),
        ("instruction,output,text\nWho?,Ada,Q: Who? A: Ada", {}, ("Who?", "Ada")),
        ("prompt,answer\nWho?,<think>Hm.</think> Ada", {}, ("Who?", "Ada")),
        ("prompt,answers\nWho?,\"['Ada', 'Lovelace']\"", {}, ("Who?", ["Ada", "Lovelace"])),
        ('prompt,answer\nWho?,"{""name"": ""Ada""}"', {}, ("Who?", {"name": "Ada"})),
        ("prompt,answer\n\"[{'role': 'user', 'content': 'Why?'}]\",So.", {}, (ASKED[1:], "So.")),
        ('{"q": "Who?", "answer": {"aliases": ["AL"], "value": "Ada"}}', {}, ("Who?", ["Ada", "AL"])),
        ('prompt,answer,"Notes\nsee, wiki",x,x,\nWho?,Ada,,,,seen', {}, ("Who?", "Ada")),
        ('{"prompt": {"first": "Who?"}, "answer": {"first": "Ada"}}', {}, ("Who?", "Ada")),
        ("prompt,answer\nSort,100 200", {}, ("Sort", "100 200")),
        ("prompt,answer\nWhich?,(1)", {}, ("Which?", "(1)")),
        ("Q,A\nWho?,Ada", {}, ("Who?", "Ada")),
        ("a,b,c\nx,y,z", {"prompt_column": ["C", "a"], "answer_column": "b"}, ("z\n\nx", "y")),
        ('text\tlabel\n"Hi" in French\tsalut', {}, ('"Hi" in French', "salut")),
        ("| prompt | answer |\n|---|---|\n| Who? | Ada |", {}, ("Who?", "Ada")),
        ("prompt,answer\nЧьи?,Ада".encode("cp1251"), {"encoding": "cp1251"}, ("Чьи?", "Ада")),
        ('{"prompt": "  if x:\\n    y", "answer": true}', {}, ("  if x:\n    y", "true")),
        ('{"prompt": "None?", "answer": 0}', {}, ("None?", "0")),
        ('{"prompt": "Sort", "answer": [1, 2]}', {}, ("Sort", "[1, 2]")),
        ('{"prompt": "Who?", "answer": ["Ada", "Lovelace"]}', {}, ("Who?", ["Ada", "Lovelace"])),
        ('{"prompt": "Who?", "answer": {"name": "Ada"}}', {}, ("Who?", {"name": "Ada"})),
    ],
    ids=range(30),
)
def test_layouts(text, options, task):
    assert read(text, **options) == [task]


@pytest.mark.parametrize(
    ("separator", "written", "options"),
    [
        (",", ['"1,250.50"', "-3", "12000"], {}),
        (",", ["$1250.5", "(3)", "1.2E+04"], {}),
        (";", ["1.250,50", "-3,00", "12.000"], {}),
        (";", ["1\u202f250,5 €", "\u22123", "12 000"], {}),
        ("\t", ["1250.5", "-3.0", "12'000"], {}),
        (",", ['"1250,5"', "-3", "12000"], {"decimal_mark": ","}),
    ],
)
def test_numbers_as_spreadsheets_write_them(separator, written, options):
    text = "\n".join(f"{prompt}{separator}{answer}" for prompt, answer in zip("qxyz", ["a", *written], strict=True))
    parsed = parse(text, **options)
    assert [row.answer for row in parsed.rows] == ["1250.5", "-3", "12000"]
    assert parsed.scorer == "number"


def test_the_notes_say_what_was_assumed():
    assert parse('q,a\nx,"Two and two.\n#### 4"').scorer == "number"
    assert parse("id,q,a\n1,x,3.10").notes == [
        "Answers are read as numbers, '3.10' as 3.1. If they are none, give --scorer exact.",
        "The prompt is 'q', the answer is 'a', and the scorer is number. Not used: 'id'.",
    ]


def test_codes_and_an_exact_scorer_keep_their_digits():
    assert read("q,a\nx,007\ny,1.10") == [("x", "007"), ("y", "1.10")]
    assert parse("q,a\nx,007").scorer == "exact"
    assert read('q,a\nx,"1,20"', scorer="exact") == [("x", "1,20")]


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("", {}, "The file is empty"),
        (HEADER, {}, "no tasks"),
        (BODY, {}, "name the columns with --header"),
        ("Frage;Antwort\na;b", {}, "No column holds the prompt.* 'Frage', 'Antwort'"),
        ("prompt,notes\na,b", {}, "No column holds the answer.*--answer-column"),
        ("prompt,question,answer\na,b,c", {}, "'prompt' and 'question' could both be meant.*--prompt-column"),
        ("prompt,answer,Answer\na,b,c", {}, "two columns are named 'Answer'"),
        (CSV, {"answer_column": "anser"}, "Did you mean 'answer'"),
        (f"{CSV}One, two,three", {}, "line 6: there are more values than the 2 columns"),
        (f'{HEADER}\n"Open,a\nb,c', {}, "line 2: the double quotes don't pair up"),
        (f"{CSV}Why?,", {}, "line 6: the answer .* is empty"),
        (f"{CSV},So", {}, "line 6: the prompt .* is empty"),
        (f"{CSV}Why?,#N/A", {}, "line 6: 'answer' holds the spreadsheet error #N/A"),
        (json.dumps([ROWS[0], {"prompt": "a"}]), {}, "item 2: the answer"),
        (f"{JSONL}\n{{", {}, "line 4: not JSON"),
        ('{"messages": [{"role": "usr", "content": "a"}], "answer": 1}', {}, "the role 'usr'"),
        ("prompt;answer\na;1.234", {}, "line 2: the answer '1.234' can be read in more than one way"),
        ("prompt\tanswer\na\t1.234", {}, "line 2: the answer '1.234' can be read in more than one way"),
        ('prompt,answer\na,"1,2"', {}, "--decimal-mark"),
        ("prompt;answer\na;1,5\nb;2.5", {}, "line 2 has the answer '1,5' and line 3 has '2.5'"),
        (CSV, {"scorer": "number"}, "line 2: the answer 'yes' holds no number"),
        (f"{HEADER}\na,(b", {"scorer": "regex"}, "line 2: .* is no regular expression"),
        ("prompt,answer\nЧьи дни?,Пляж".encode("cp1251"), {}, "line 2: the text is not utf-8.*--encoding"),
        (CSV, {"encoding": "klingon"}, "no text encoding named 'klingon'"),
        ("prompt,answer,split\na,b,other", {}, "line 2: the split 'other' is not train"),
        ("prompt,review,answer\nMood?,great,good\nMood?,awful,bad", {}, "a part of them may be in 'review'"),
        ("question,response,reference\na,b,Smith 2019", {}, "could both be meant"),
        ('{"q": "a", "choices": ["x", "y", "z"], "answer": 1}', {}, "count from 0 or from 1"),
        ("prompt,answers\na,['x' 'y']", {}, "line 2: .* NumPy array"),
        (f"{HEADER}\na,3\\sqrt{{5}}", {"scorer": "number"}, "holds no number"),
        (b"PK\3\4", {}, "no readable workbook"),
        (gzip.compress(CSV.encode())[:-9], {}, "cut short"),
    ],
    ids=range(32),
)
def test_what_cannot_be_read_is_named(text, options, complaint):
    with pytest.raises(Invalid, match=complaint):
        read(text, **options)


PIECES = st.sampled_from(["prompt", "answer", "messages", *',;\t|\n"[]{}:1.é\0 ', '"prompt":', '"answer":', "null"])


@settings(max_examples=300)
@given(st.sampled_from(["", f"{HEADER}\n", '{"prompt":']), st.lists(PIECES, max_size=12))
def test_any_file_is_read_or_refused_in_words(start, pieces):
    try:
        rows = read(start + "".join(pieces))
    except Invalid as error:
        rows = [(str(error), "refused")]
    assert all(prompt and answer is not None for prompt, answer in rows)


def splits(lines):
    tasks = parse("\n".join(["prompt,answer,split", *lines])).task_set()[0]
    task_splits = tasks.splits()
    return {
        split: {tasks.rows[number].prompt for number in task_splits.draw(split, 10**6, Random(0))}
        for split in ("train", "validation", "test")
    }


def test_copies_never_leak_and_a_task_keeps_its_split_when_the_file_grows():
    lines = [f"Is {number} odd?,{number % 2}" for number in range(300)]
    near_copies = [line.upper().replace("?", " ") for line in lines]
    few = splits(lines[:100])
    many = splits(lines[::-1] + lines + near_copies)
    numbers = {split: {prompt.split()[1] for prompt in prompts} for split, prompts in many.items()}
    assert sum(map(len, numbers.values())) == 300
    assert all({prompt.split()[1] for prompt in few[split]} <= numbers[split] for split in few)
    assert 40 < len(many["test"]) == len(numbers["test"]) < 80


@pytest.mark.parametrize("variants", [[("", "ab"), ("", "AB")], [("In French", "ab"), ("In German", "ab")]])
def test_near_copies_with_other_answers_share_a_split_and_are_all_tested(variants):
    lines = [
        f"{system},{word} {number},answer {kind}"
        for number in range(100)
        for kind, (system, word) in enumerate(variants)
    ]
    tasks, _ = parse("\n".join(["system,prompt,answer", *lines])).task_set()
    assert sum(tasks.splits().sizes().values()) == 200
    tested = [tasks.rows[index] for index in tasks.splits().draw("test", 200, Random(0))]
    assert len(tested) == 2 * len({row.content() for row in tested})


def test_worked_solutions_take_the_place_of_bare_answers_that_they_all_end_in():
    lines = [rf"Double {n}.,Add {n} to itself and get $\boxed{{{2 * n}}}$.,{2 * n}" for n in range(5)]
    text = "\n".join(["problem,solution,answer", *lines])
    assert read(text)[1] == ("Double 1.", r"Add 1 to itself and get $\boxed{2}$.")
    assert read(text, answer_column="answer")[1] == ("Double 1.", "2")
    assert read(text, scorer="exact")[1] == ("Double 1.", "2")
    assert read(text + "\nDouble 9.,It is $\\boxed{17}$.,18")[1] == ("Double 1.", "2")


def test_near_copies_are_counted_in_a_note():
    _, notes = parse("q,a\nWhy?,so\nwhy,so\nHow?,thus").task_set()
    assert notes[-1].endswith("in a test count once: 1.")


def test_one_prompt_with_two_answers_is_one_task():
    tasks, notes = parse("q,a\nx,up\ny,in\nx,down\nx,up").task_set()
    assert [(row.prompt, row.answer) for row in tasks.rows] == [("x", ["up", "down"]), ("y", "in")]
    assert "count once: 2" in notes[-2]


def test_a_files_own_test_split_is_kept_and_wins_over_a_copy():
    parsed = splits([*(f"q{n},a,train" for n in range(50)), "q0,a,Test", "Q1,a,test", "other,a,held-out"])
    assert len(parsed["test"]) == 3
    assert parsed["train"] | parsed["validation"] == {f"q{n}" for n in range(2, 50)}


@given(st.sets(st.text(max_size=3), min_size=2, max_size=6))
def test_even_two_tasks_can_be_split(texts):
    sizes = TaskSplits((text, text, None) for text in texts).sizes()
    assert sum(sizes.values()) == len(texts)
    assert min(sizes["train"], sizes["test"]) > 0


@pytest.mark.slow
def test_a_dry_run_prints_the_tasks_and_needs_no_mesh(tmp_path):
    file = tmp_path / "my tasks.CSV"
    file.write_bytes(SAVED["excel, ansi"])
    done = evomesh("train", "--tasks", file, "--dry-run", EVOMESH_URL="http://127.0.0.1:1", LC_ALL="C")
    assert done.returncode == 0
    assert list(map(json.loads, done.stdout.splitlines())) == ROWS
    assert "read as Windows-1252" in done.stderr
    failed = evomesh("train", "--tasks", "-", "--dry-run", input="prompt,answer\na,\n")
    assert failed.returncode == 1
    assert failed.stdout == ""
    assert failed.stderr.startswith("evomesh: -: line 2: ")


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["Train"]),
        ("validation", ["val", "dev-2"]),
        ("test", ["test_hard", "testset", "held-out", "eval"]),
        (None, ["device", "value"]),
    ],
)
def test_a_split_goes_by_a_whole_word(split, names):
    for name in names:
        assert split_named(name) == split
