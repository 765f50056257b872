"""No part of a question is dropped or doubled in silence, and a refusal names the flag that helps."""

import json
from pathlib import Path

import pytest

from evomesh.core.errors import Invalid
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from tests.support.browser import chromium, fits_a_phone, region, shows
from tests.support.commands import evomesh


def encoded(file):
    return (file if isinstance(file, str) else "\n".join(map(json.dumps, file))).encode()


def read(file, **options):
    return [(row.prompt, row.answer) for row in read_tasks(encoded(file), TaskFileOptions(**options)).rows]


def notes(file, **options):
    return " ".join(read_tasks(encoded(file), TaskFileOptions(**options)).notes)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


METALS = ["tin", "gold", "iron"]
LETTERED = "Which rusts?\n\nA. tin\nB. gold\nC. iron"
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", METALS, strict=True)]
CHOICES = {
    "from 1": ("question,A,B,C,answer\nWhich rusts?,tin,gold,iron,3", {}),
    "from 0": ("question,A,B,C,answer\nWhich rusts?,tin,gold,iron,2", {"first_choice": "0"}),
    "as a float": ("question,A,B,C,answer\nWhich rusts?,tin,gold,iron,3.0", {}),
    "no header, from Excel": ("sep=;\nWhich rusts?;tin;gold;iron;C;", {"header": "question,A,B,C,answer"}),
    "in brackets": ("question,A,B,C,answer\nWhich rusts?,tin,gold,iron,(c)", {}),
    "letter and text": ("question,A,B,C,answer\nWhich rusts?,tin,gold,iron,C) iron", {}),
    "prefixed": ("question,opa,opb,opc,answer\nWhich rusts?,tin,gold,iron,C", {}),
    "named prompt": ("ask,A,B,C,answer\nWhich rusts?,tin,gold,iron,C", {"prompt_column": ["ask"]}),
    "named choices": ("question,x,y,z,answer\nWhich rusts?,tin,gold,iron,C", {"choices_column": ["x", "y", "z"]}),
    "named as prompt": ([{"q": "Which rusts?", "choices": METALS, "answer": 3}], {"prompt_column": ["q", "choices"]}),
    "with letters": ([{"q": "Which rusts?", "options": ["A)tin", "(B) gold", "C. iron"], "answer": "C"}], {}),
    "listed already": ([{"q": LETTERED, "options": METALS, "answer": "C"}], {}),
    "by digit": ([{"q": "Which rusts?", "choices": dict(zip("123", METALS, strict=True)), "answer": 3}], {}),
    "nested": ([{"question": {"stem": "Which rusts?", "choices": LABELLED}, "answerKey": "C"}], {}),
    "nested, named": (
        [{"question": {"stem": "Which rusts?", "choices": LABELLED}, "gold_key": "C"}],
        {"prompt_column": ["question"], "answer_column": "gold_key"},
    ),
    "no header": ("Which rusts?,tin,gold,iron,C", {"header": "question,A,B,C,answer"}),
}


@pytest.mark.parametrize("form", CHOICES)
def test_choices_stand_once_in_the_prompt_and_the_answer_is_a_letter(form):
    file, options = CHOICES[form]
    assert read(file, **options) == [(LETTERED, "C")]


def test_a_zero_shows_that_choices_count_from_it():
    assert [answer for _, answer in read("q,A,B,C,answer\nx,tin,gold,iron,0\ny,tin,gold,iron,2")] == ["A", "C"]


def test_a_blank_choice_does_not_shift_the_letters():
    assert read("q,A,B,C,answer\nWhich?,tin,,iron,C") == [("Which?\n\nA. tin\nC. iron", "C")]


def test_the_tenth_choice_is_kept_and_comes_last():
    row = {"q": "Which?", "answer": 10} | {f"option{number}": f"no. {number}" for number in range(1, 11)}
    [(prompt, answer)] = read([row])
    assert prompt.splitlines()[-1] == "J. no. 10"
    assert answer == "J"


def test_choices_join_the_last_message_of_a_conversation():
    assert read([{"prompt": [user("Which rusts?")], "choices": METALS, "answer": "C"}]) == [([user(LETTERED)], "C")]


def test_lettered_columns_are_choices_also_beside_a_worded_answer():
    assert read("q,A,B,C,answer\nWhich rusts?,tin,gold,iron,The last one") == [(LETTERED, "The last one")]


def test_choices_can_be_left_out():
    assert read([{"q": "Which?", "choices": METALS, "answer": "iron"}], choices_column=["none"]) == [("Which?", "iron")]


def test_one_stray_answer_keeps_the_choices_and_is_named():
    file = "q,A,B,answer\nx,tin,iron,A\ny,tin,iron,B\nz,tin,iron,E"
    assert read(file)[0] == ("x\n\nA. tin\nB. iron", "A")
    assert "not one of their choices: 1, such as 'E' (line 4)" in notes(file)


STORY = "Ada had nine plums and gave two away."


@pytest.mark.parametrize(
    "row",
    [
        {"Body": STORY, "Question": "How many now?"},
        {"story": STORY, "question": "How many now?"},
        {"inputs": {"context": STORY, "question": "How many now?"}},
        {"context": STORY, "question": f"{STORY} How many now?"},
        {"context": f"{STORY} How many now?", "question": "How many now?"},
        {"text": f"{STORY} How many now?", "question": "How many now?"},
        {"context": STORY, "passage": STORY, "question": "How many now?"},
    ],
    ids=range(7),
)
def test_a_story_stands_once_before_its_question(row):
    [(prompt, _)] = read([row | {"answer": 7}])
    assert " ".join(prompt.split()) == f"{STORY} How many now?"


def test_a_short_input_that_happens_to_be_in_its_instruction_is_kept():
    assert read("instruction,input,output\nMultiply by 5.,5,25\nAdd 1.,7,8")[0] == ("Multiply by 5.\n\n5", "25")


def test_a_column_without_a_name_is_no_system_message():
    rows = [{"": 7, "question": "Who?", "answer": "Ada", "level": 2}]
    assert read(rows) == [("Who?", "Ada")]
    assert "Not used: '', 'level'." in notes(rows)


def test_a_system_column_joins_a_conversations_own():
    row = {"system": "Be kind.", "messages": [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Yo")]}
    assert read([row])[0][0][0]["content"] == "Be kind.\n\nBe brief."


def test_sentences_that_are_left_out_are_a_warning_and_a_refusal_once_they_tell_tasks_apart():
    rows = [{"setup": STORY, "question": f"How many in week {week}?", "answer": 70} for week in range(9)]
    assert "Warning: 'setup' holds text that the model won't see" in notes(rows)
    rows.append(rows[0] | {"setup": "Bo had six plums and ate them all.", "answer": 0})
    with pytest.raises(Invalid, match=r"line 1 and line 10 .* --prompt-column setup --prompt-column question"):
        read(rows)
    assert len(dict(read(rows, prompt_column=["setup", "question"]))) == 10


def test_an_explanation_is_no_part_of_a_question():
    assert "Warning" not in notes([{"question": "How many?", "rationale": STORY, "answer": 7}])


def test_a_short_column_that_tells_tasks_apart_is_named():
    file = "id,q,unit,a\n1,How far?,km,1\n2,How far?,m,1000\n3,Why?,m,so\n4,Who?,m,me"
    assert "Warning: line 2 and line 3 have one prompt and different answers, and differ in 'unit'" in notes(file)


@pytest.mark.parametrize(
    "row",
    [
        lambda asked, reply, good: {"messages": [user(asked), assistant(reply)], "label": good},
        lambda asked, reply, good: {"messages": [user(asked), assistant(reply)], "reward": 0.7 * good},
        lambda asked, reply, good: {"prompt": asked, "completion": reply, "label": good},
        lambda asked, reply, good: {"prompt": [user(asked)], "completion": [assistant(reply)], "label": int(good)},
    ],
    ids=range(4),
)
def test_a_reply_that_is_rated_bad_is_left_out(row):
    rows = [row("Sky?", "Blue", True), row("Sky?", "Dunno", False), row("Coal?", "Black", True)]
    assert [answer for _, answer in read(rows)] == ["Blue", "Black"]
    assert "rates as bad are left out: 1." in notes(rows)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("text,output,label\nx,sad,0\ny,glad,1\nz,sad,0", {}),
        ("question,answer,response,correct\nx,up,in,false\ny,down,down,true\nz,out,on,false", {}),
        ("prompt,completion,label\nx,up,false\ny,down,true\nz,out,false", {"answer_column": "label"}),
    ],
    ids=["a class's number", "a rating of another column", "the answer itself"],
)
def test_what_only_looks_like_a_rating_drops_no_row(file, options):
    assert len(read(file, **options)) == 3


@pytest.mark.parametrize(
    ("prompt", "marker"),
    [
        (
            "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nSo",
            "<|im_start|>",
        ),
        ("<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nWhy?<|eot_id|>", "<|eot_id|>"),
        ("<s>[INST] Why? [/INST]", "[INST]"),
        ("<bos><start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n", "<start_of_turn>"),
        ("<|user|>\nWhy?</s>\n<|assistant|>\n", "<|assistant|>"),
    ],
    ids=range(5),
)
def test_a_templated_prompt_is_refused_by_its_markers(prompt, marker):
    for given in (prompt, [user(prompt)]):
        with pytest.raises(Invalid, match="line 1: the prompt is in a chat template already") as refusal:
            read([{"prompt": given, "answer": "So."}])
        assert marker in str(refusal.value)


@pytest.mark.parametrize(
    "prompt",
    [
        "What do <|im_start|> and <|im_end|> mean?",
        "<|im_start|> opens a turn. Does <|im_end|> close it?",
        "[INST] and [/INST] belong to which model?",
        "Name this format:\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant",
    ],
)
def test_a_question_about_markers_is_a_task(prompt):
    assert read([{"prompt": prompt, "answer": "So."}]) == [(prompt, "So.")]


@pytest.mark.parametrize(
    ("file", "warned"),
    [
        ("prompt,target\nReach 12 with 3 and 4.,12\nReach 10 with 2 and 5.,10", True),
        ("prompt,target\nHalve 24.,12\nReach 10 with 2 and 5.,10", False),
        ("prompt,target\nLast digit of 42?,2\nLast digit of 17?,7", False),
        ("prompt,target\nIs ice hot? Say yes or no.,no\nIs fire hot? Say yes or no.,yes", False),
    ],
)
def test_answers_that_can_be_copied_from_their_prompts_are_a_warning(file, warned):
    assert ("every answer stands in its prompt" in notes(file)) == warned


def test_an_assertion_gives_its_value_and_its_scorer():
    parsed = read_tasks(b"q,__expected\nx,icontains:Oslo\ny,contains: Rome", TaskFileOptions())
    assert [row.answer for row in parsed.rows] == ["Oslo", "Rome"]
    assert parsed.scorer == "contains"
    assert read("q,answer\nLabel?,contains: nuts") == [("Label?", "contains: nuts")]


def test_a_conversation_inside_an_object_is_the_prompt():
    row = {"input": {"messages": [user("Sky?")]}, "liked": [assistant("Blue")], "disliked": [assistant("Red")]}
    with pytest.raises(Invalid, match=r"--answer-column.*'liked'"):
        read([row])
    assert read([row], answer_column="liked") == [([user("Sky?")], "Blue")]


def test_values_at_any_depth_can_be_named():
    row = {"item": {"card": {"front": "Sky?", "back": "Blue"}}, "id": 1}
    assert read([row], prompt_column=["item.card.front"], answer_column="item.card.back") == [("Sky?", "Blue")]


SPANS = [{"text": text, "answer_start": 0} for text in ("Ada", "Ada", "Ada had")]
QUESTIONS = [{"question": "Who?", "answers": SPANS}, {"question": "Where?", "answers": []}]
BOOK = {"edition": 2, "chapters": [{"title": "Plums", "pages": [{"context": STORY, "asked": QUESTIONS}]}]}


def test_nested_lists_are_read_with_the_flags_that_the_refusals_name():
    with pytest.raises(Invalid, match=r"--rows chapters\.pages\.asked$"):
        read([BOOK])
    with pytest.raises(Invalid, match=r"chapters\[0\]\.pages\[0\]\.asked\[1\]: .* --empty-answer"):
        read([BOOK], rows="chapters.pages.asked")
    tasks = read([BOOK], rows="chapters.pages.asked", empty_answer="unknown")
    assert tasks == [(f"{STORY}\n\nWho?", ["Ada", "Ada had"]), (f"{STORY}\n\nWhere?", "unknown")]


def test_a_passage_beside_the_list_of_rows_is_pointed_out():
    file = [{"passage": STORY, "items": [{"question": "Who?", "answer": "Ada"}]}]
    assert "Not read: 'passage' beside the rows. --rows items" in notes(file)
    assert read(file, rows="items") == [(f"{STORY}\n\nWho?", "Ada")]


@pytest.mark.parametrize(
    "file",
    [
        "Up, or down?\tup\nIn, or out?\tin",
        '"Up, or down?",up\n"In, or out?",in',
        '[["Up, or down?", "up"], ["In, or out?", "in"]]',
    ],
)
def test_a_file_with_no_header_keeps_its_first_row(file):
    with pytest.raises(Invalid, match="--header"):
        read(file)
    assert read(file, header="prompt, answer") == [("Up, or down?", "up"), ("In, or out?", "in")]


def test_an_agent_gets_rows_with_no_header_and_every_column_that_joins_its_prompt():
    given = read_agent_tasks(b"Oslo,1\nRome,2", TaskFileOptions(header="city,size")).rows[0]
    assert given.more["task"] == {"city": "Oslo", "size": "1"}
    assert read_agent_tasks(b"body,question,answer\nRain.,Wet?,yes", TaskFileOptions()).rows[0].more == {
        "body": "Rain."
    }


CALL = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"name": "clock", "arguments": {}}]}


@pytest.mark.parametrize(
    ("file", "options", "complaint"),
    [
        ("Kind,Question,Top Reply\nsky,Why?,a; b; c; d; e", {}, "No column holds the answer.*'Question', 'Top Reply'"),
        ("Frage,Antwort\nWas?,a; b; c; d\nWo?,da", {}, "No column holds the prompt.*'Frage', 'Antwort'"),
        ([{"messages": [user("Time?"), CALL]}], {}, "line 1: the reply is a tool call"),
        ([{"prompt": "Time?", "completion": [CALL]}], {}, "line 1: the reply is a tool call"),
        ("q,a\nx,<think>Hm.</think>", {}, "is only reasoning"),
        ([{"input": {"city": "Oslo"}, "answer": "NO"}], {}, "'input' is an object.*'input.city'.*--prompt-column"),
        ([{"m": [user("x")], "c": "y", "answer": 1}], {"prompt_column": ["c", "m"]}, "'m' is a conversation"),
        ("q,__expected\nx,llm-rubric:is polite", {}, "line 2: .* no built-in scorer checks"),
        ("q,__expected\nx,not-contains:rude", {}, "line 2: .* no built-in scorer checks"),
        ("q,__expected\nx,contains:a\ny,b", {}, "different scorers.*--scorer"),
        ("prompt,completion,label\nx,y,false", {}, "rates every reply as bad"),
        ("q,A,B,C,answer\nx,tin,gold,iron,1", {}, "--first-choice"),
        ("q,A,B,answer\nx,tin,iron,0\ny,tin,iron,2", {}, "line 2 has 0, and line 3 has 2"),
        ("q,A,B,answer\nx,tin,iron,2", {"first_choice": "0"}, "line 2: there is no choice number 2"),
        ("x,y,z", {"header": "q,a"}, "--header names 2 columns, and the rows have 3"),
        ("x,y", {"header": "q,q"}, "a name of its own"),
        ([BOOK], {"rows": "chapters.page"}, "there is no 'page' among 'title', 'pages'"),
    ],
    ids=range(17),
)
def test_a_refusal_names_its_cause(file, options, complaint):
    with pytest.raises(Invalid, match=complaint):
        read(file, **options)


def test_the_command_has_the_flags():
    flags = "--header q,x,y,answer --choices-column x --choices-column y --first-choice 1 --empty-answer 1"
    done = evomesh("train", "--tasks", "-", "--dry-run", *flags.split(), input="Which?,up,down,\n")
    assert json.loads(done.stdout) == {"prompt": "Which?\n\nA. up\nB. down", "answer": "A"}


async def test_the_dashboards_form_takes_every_option_and_a_test_file(mesh):
    await mesh.start("coordinator", "controller")
    Path("sums.csv").write_text("".join(f"Take {number}.,Is it odd?,no,yes,{number % 2}\n" for number in range(30)))
    Path("held.csv").write_text("Take 99.,Is it odd?,no,yes,1\n")
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/start")
        await page.get_by_label("file", exact=True).set_input_files(Path("sums.csv").resolve())
        await shows(page.get_by_role("alert"), "Not stored", "“header”")
        for option in TaskFileOptions.model_fields:
            assert await region(page, "Your own tasks").locator(f"[name={option}]").count() == 1
        for label, text in {
            "header": "one,two,x,y,answer",
            "prompt column": "one + two",
            "choices column": "x + y",
        }.items():
            await page.get_by_label(label, exact=True).fill(text)
        await page.get_by_text("Official splits").click()
        await page.get_by_label("test file").set_input_files(Path("held.csv").resolve())
        await shows(region(page, "Your own tasks"), "stored as sums", " 1 test", "'one' + 'two' + 'x' + 'y'")
        assert await fits_a_phone(page)
