"""The built-in scorers, and which of them a file gets."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evomesh.core.errors import Fault, Outage
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.scorers import SCORERS, as_reply, is_worked_out, math_process
from tests.support.broker import ROOT

COLOURS = "Which colour is the sky?\n\nA. light blue\nB. green\nC. Vitamin D\nD. Both A and B"


def assert_scores(scorer, task, right, wrong):
    scores = {reply: SCORERS[scorer](reply, task) for reply in right + wrong}
    assert scores == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


def read(answers, prompt="Question"):
    lines = [json.dumps({"prompt": f"{n}: {prompt}", "answer": answer}) for n, answer in enumerate(answers)]
    return read_tasks("\n".join(lines).encode(), TaskFileOptions())


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("scorer", "answer", "right", "wrong"),
    [
        ("exact", "New York", [" new  york.", '"New York"', "**New York**"], ["It is New York", "York", ""]),
        ("exact", "-1", ["-1"], ["1"]),
        ("exact", ".", ["."], ["", ".."]),
        ("exact", "***", ["***"], ["*", "****"]),
        ("exact", "top_up", ["Top_up"], ["top_up_failed", "top up", "top_up, top_up_failed"]),
        ("exact", "10²", ["10²"], ["102"]),
        ("exact", ["a", "b"], ["A", "b"], ["a b"]),
        ("exact", {"x": [1]}, ['{"x":[1]}', '```json\n{"x": [1]}\n```'], ['{"x": 1}', "{"]),
        ("contains", "4", ["It is 4.", "(4)", "4, I think"], ["42", "4.5", "0.4", "14"]),
        ("contains", "C++", ["I like c++ best"], ["C"]),
        ("contains", "東京", ["首都は東京です"], ["京都"]),
        ("contains", "2", ["pages 1-2"], ["-2", "1/2", "2/3"]),
        ("regex", r"^\d{4}$", ["2024\n"], ["in 2024"]),
    ],
)
def test_texts(scorer, answer, right, wrong):
    assert_scores(scorer, {"answer": answer}, right, wrong)


@pytest.mark.parametrize("scorer", ["number", "math"])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("1200", ["2 + 2, so $1,200.00.", r"\boxed{1200} in 3 steps", "1.2e3"], ["1200 or 5", "-1200", "no", ""]),
        ("1200", [r"\boxed{1{,}200}", r"\boxed{\$1,\!200}", r"\boxed{1.2 \times 10^3}"], [r"\boxed{1.2 \times 10^4}"]),
        ("So 3 - 5 = -2.\n#### -2", ["-2", "it is \u22122", r"\boxed{x = -2}"], ["2", r"\boxed{x \le -2}"]),
        ("0.5", ["1/2", ".50", r"\boxed{\frac12}", r"It is $\frac{1}{2}$."], ["0.51", "1/0"]),
        ("-0.2", [r"\boxed{\frac{-1}{5}}", r"\boxed{-\dfrac{1}{5}}", r"\boxed{-\frac15}"], [r"\boxed{\frac15}"]),
        ("2.5", [r"\boxed{2\frac{1}{2}}", "It takes 2 1/2 hours"], [r"\boxed{4\frac{1}{2}}"]),
        ("10.5", [], [r"\boxed{2\frac{1}{2}}", r"It is $2\frac{1}{2}$"]),
        ("10000000000000001", ["10000000000000001"], ["10000000000000000"]),
        ("0.0000001", ["1e-7", r"\boxed{1.0 \times 10^{-7}}"], ["0", r"\boxed{3.0 \times 10^{-7}}"]),
        ("1" * 30, ["1" * 30], ["1" * 29 + "2", "9" * 5000]),
        ("25", ["It is 25 m².", "The hall has 25 m^2", r"\boxed{25 \text{ m}^2} in 3 steps"], [r"\boxed{25\pi}"]),
        ("7", [r"\boxed{\text{7}}", r"\boxed{\mathbf{7}}", r"\boxed{7\ \mathrm{kg}}", "#### 7 hens"], ["\u20137"]),
        (
            "7",
            [],
            [r"\boxed{7z}", r"\boxed{z+7}", r"\boxed{7!}", r"\boxed{\sqrt{7}}", r"It is $2^7$", r"\boxed{sin 7}"],
        ),
        ("7", ["It is 7, not 12.", "Not 12 but 7"], ["The answer is not 7.", "It is 12, not 7.", "It can't be $7."]),
        ("7", [], [r"\boxed{2 or 7}", r"\boxed{1, 2, 7}", r"\boxed{2} or \boxed{7}", "The answer is 2 or 7."]),
        ("7", [r"\boxed{2} is wrong, it is \boxed{7}"], [r"\boxed{7}, or rather \boxed{", r"\boxed{7"]),
        ("7", ["#### 7\n\nNow take 3 more", "#### 1. Add\n3 + 4 = 7", "#### Step 2\nWe get 7"], ["7 so\n#### 8"]),
        (
            "7",
            ["The answer is 7, since 3 + 4 gives it.", "**Answer:** 7", "The answer is 3 + 4 = 7"],
            ["Answer: 8 (7)"],
        ),
    ],
)
def test_numbers(scorer, answer, right, wrong):
    assert_scores(scorer, {"answer": answer}, right, wrong)


def test_number_reads_units_and_decimal_commas():
    assert_scores("number", {"answer": "25 m²"}, ["25"], ["2"])
    assert_scores("number", {"answer": r"\frac{7}{2}"}, ["3,5", r"\boxed{\dfrac{7}{2}}"], ["2", "5", "1,2,3,5"])


@pytest.mark.parametrize("scorer", ["number", "math"])
def test_repeating_the_question_is_no_answer(scorer):
    task = {"prompt": r"Compute $17 \times 23$.", "answer": "391"}
    assert_scores(scorer, task, [r"\boxed{17 \times 23 = 391}"], [r"\boxed{17\times 23}"])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{\sqrt{2}}{2}", [r"\boxed{\frac{1}{\sqrt2}}", r"So it is $1/\sqrt{2}$."], [r"\boxed{\sqrt2}", "2"]),
        (r"We expand, and get $\boxed{x^2+2x+1}$.", [r"\boxed{(x+1)^2}", "The answer is 1 + 2x + x^2."], ["1"]),
        ("1, 2", [r"\boxed{2, 1}", r"$\boxed{1}$ and $\boxed{2}$", "The roots are $1$ and $2$."], ["1.2", "2"]),
        ("(1, 2)", [r"\boxed{\left(1,2\right)}"], [r"\boxed{(2, 1)}"]),
        (r"[0, \infty)", [r"\boxed{[0,+\infty)}"], [r"\boxed{(0,\infty)}"]),
        (r"\{1, 2\}", [r"\boxed{\{2, 1\}}"], [r"\boxed{\{1\}}"]),
        ("y = 3", [r"\boxed{y=3}", r"\boxed{3}"], [r"\boxed{x = 3}"]),
        (r"25\%", [r"\boxed{0.25}", r"\boxed{25}"], [r"\boxed{2.5}"]),
        ("1024", [r"\boxed{2^{10}}"], [r"\boxed{2^{11}}"]),
        (r"It is $\boxed 9$.", ["9"], ["8"]),
        (r"\text{listen}", [r"\boxed{Listen}", "The answer is listen."], [r"\boxed{silent}"]),
        (r"Nine is odd, so $\boxed{no}$.", ["The answer is no."], [r"\boxed{on}"]),
        ("2024-01-05", [r"\boxed{2024-01-05}"], [r"\boxed{2024-05-01}", r"\boxed{2018}"]),
        ("3 red hens, 2 grey", [r"\boxed{\text{3 red hens, 2 grey}}"], [r"\boxed{2 red hens, 3 grey}"]),
        ("4:30", [r"\boxed{\text{4:30}}"], [r"\boxed{2:15}"]),
    ],
)
def test_mathematics(answer, right, wrong):
    assert_scores("math", {"answer": answer}, [answer, *right], wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("A", ["A", "a", "(A)", "A.", "**A**", "A) light blue", "Light blue.", r"\boxed{\text{A}}"], ["B", "AB", ""]),
        ("A", ["I think the answer is A.", "Answer: a", "A is correct.", "I would go with A here"], ["Not A."]),
        ("A", [], ["A hard question.", "A wild guess: B.", "The answer is a mystery.", "It draws 3 A."]),
        ("B", ["A wild guess: B.", "It is not A, but B.", "A is wrong, so B.", "The answer is green."], ["B is wrong"]),
        ("A", [], ["A or B", "A, B", "A\nB", "A. light blue\nB. green", r"\boxed{A} or \boxed{B}", "A/B"]),
        ("A", [], ["The answer is A or B.", "The answer is (A), but it could be (B).", "The answer is A and also B"]),
        ("A", [], ["A. light blue\n\nB. green", "I would not choose A.", "Option A is unlikely."]),
        ("B", [], ["A or B", "The answer is A. The answer is B.", "The answer is (A), (B) or (C)."]),
        ("A", ["The answer is A, as B is for grass.", "A. light blue\n\nGrass would be B."], ["A. No, rather B."]),
        ("B", ["The answer is A. No, wait: the answer is B.", "A fails and C too.\nFinal answer: **B**"], []),
        ("C", ["C. Vitamin D", "The answer is (C) Vitamin D."], ["D"]),
        ("D", ["D. Both A and B", "Both A and B"], ["A and B"]),
        ("(B)", ["B"], ["A"]),
        ("Grass is no sky. The answer is (A).", ["A"], ["B"]),
        (["A", "B"], ["A", "(B)"], ["C", "A and B"]),
    ],
)
def test_multiple_choice(answer, right, wrong):
    assert_scores("choice", {"prompt": COLOURS, "answer": answer}, right, wrong)


@pytest.mark.parametrize(
    ("formula", "answer", "equal"),
    [
        (r"\sqrt{8}", r"2\sqrt{2}", r"\sqrt{2} \cdot 2"),
        (r"\frac{3}{6}", r"\frac{1}{2}", "0.5"),
        ("x^2+2x+1", "(x+1)^2", "(1+x)^2"),
    ],
)
def test_the_formula_to_simplify_is_not_its_own_answer(formula, answer, equal):
    task = {"prompt": f"Simplify ${formula}$.", "answer": answer}
    replies = [task["prompt"], rf"\boxed{{{formula}}}", rf"\boxed{{{equal}}}"]
    assert [SCORERS["math"](reply, task) for reply in replies] == [False, False, True]


def test_the_pronoun_is_no_choice():
    prompt = "\n".join(f"{letter}. {number}" for number, letter in enumerate("ABCDEFGHIJ"))
    assert_scores("choice", {"prompt": prompt, "answer": "I"}, ["I", "I pick I."], ["I do not know.", "I'm lost"])


@pytest.mark.parametrize(
    ("scorer", "prompt", "answers"),
    [
        ("choice", COLOURS, ["A", "D"]),
        ("choice", "Which? (A) one (B) two", ["(A)", "(B)"]),
        ("choice", "Which?\na) one\nb) two\nPut the letter in \\boxed{}.", ["a", "b"]),
        ("number", "How many?", ["3", "1,200", "Half of 4.\n#### 2"]),
        ("number", "Give the result after ####.", ["3", "4"]),
        ("math", r"Put the result in \boxed{}.", ["3", "x+1"]),
        ("math", "Give the result after ####.", ["3", "3x"]),
        ("math", "Solve it.", [r"So $\boxed{\sqrt{2}}$.", r"It is \boxed{3}."]),
        ("math", "Solve it.", ["3", r"\frac{1}{2}", "(1, 2)"]),
        ("math", "Solve it.", ["3", "1/2"]),
        ("exact", "Which unit?", ["kg", "m^2", "s"]),
        ("exact", "Which grade?", ["A", "B"]),
        ("exact", COLOURS, ["A, B", "B, C"]),
        ("exact", "When?", ["2024-01-05", "1999-12-31"]),
        ("exact", "When?", ["3/4", "12/25"]),
        ("exact", "Which code?", ["00123", "00456"]),
        ("exact", "Which code?", ["AB-12", "X9"]),
        ("exact", "Which?", ["1.2.3", "2.0.1"]),
        ("exact", "Which version?", ["3.1", "3.10"]),
        ("exact", "Where?", [r"C:\temp", r"D:\pictures"]),
        ("exact", "Which pattern?", [r"^\d{4}", r"^[a-z]+"]),
        ("exact", "#### Task\nWhich intent?", ["card_lost", "top_up"]),
        ("exact", "Write a page.", ["#### Start\nIt begins.", "#### End\nIt ends."]),
    ],
)
def test_the_default_scorer(scorer, prompt, answers):
    parsed = read(answers, prompt)
    assert parsed.scorer == scorer
    for row in parsed.rows:
        assert SCORERS[scorer](as_reply(row.answer), row.task().data)
    assert not SCORERS[scorer](answers[0], parsed.rows[1].task().data)


def test_dates_are_compared_exactly():
    assert read_tasks((ROOT / "examples/dates.csv").read_bytes(), TaskFileOptions()).scorer == "exact"


def test_case_counts_only_where_it_tells_two_symbols_apart():
    cobalt, _, yes, *_ = read(["Co", "CO", "Yes", "yes"]).rows
    assert_scores("exact", cobalt.task().data, ["Co."], ["CO"])
    assert_scores("exact", yes.task().data, ["yes", "YES"], ["no"])


def test_worked_solutions_are_recognised():
    worked = ["2 + 2\n#### 4", r"So $\boxed{\sqrt{2}}$.", "Hm.\n#### yes", "It is even. The answer is (B)."]
    assert all(map(is_worked_out, worked))
    assert not any(map(is_worked_out, ["4", "#### Title\nText", r"\boxed{", "The answer is hard. It depends."]))


PIECES = st.sampled_from([*"AB17-/.,:{}()$*^ \n", r"\boxed{", "####", "The answer is ", " or ", r"\frac", "é"])


@settings(max_examples=200, deadline=None)
@given(st.lists(PIECES, min_size=1, max_size=8).map("".join).filter(str.strip))
def test_an_answer_is_a_right_reply_to_its_own_task(answer):
    task = {"prompt": COLOURS, "answer": answer}
    assert all(SCORERS[scorer](answer, task) for scorer in ("exact", "contains", "math", "choice"))


@pytest.fixture
def process():
    process = math_process.MathProcess(cpu_seconds=1)
    yield process
    process.close()


@pytest.mark.slow
@pytest.mark.parametrize("endless", ["9^{9^{9^9}}", "2^{2^{40}} + 1"])
def test_an_endless_comparison_is_wrong_on_any_thread_and_the_next_one_works(process, endless):
    with ThreadPoolExecutor(2) as threads:
        verdicts = threads.map(process.compare, ["7", "x + x"], [endless, "2x"])
        assert list(verdicts) == [False, True]
    assert process.compare("8", "2^3")


def test_a_missing_library_is_a_fault_and_no_wrong_answer(process, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('it is gone')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Fault, match="it is gone"):
        process.compare("8", "2^3")


def test_without_math_verify_the_error_names_the_extra(process, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(Outage, match="needs the `train` extra"):
        process.compare("8", "2^3")


@pytest.mark.slow
def test_the_child_evaluates_no_text_but_numerals():
    code = """
import sympy
from evomesh.scorers import math_server
math_server.evaluate_only_numerals()
print(sympy.sympify("1.5e3") == 1500.0)
try:
    sympy.sympify("print('evaluated')")
except ValueError:
    print("refused")
"""
    assert python(code).split() == ["True", "refused"]


def test_reading_and_plain_answers_need_neither_sympy_nor_a_child():
    code = r"""
import sys, psutil
from evomesh.data.task_files.layout import TaskFileOptions as Options
from evomesh.data.task_files.reading import read_tasks
from evomesh.scorers import SCORERS
parsed = read_tasks(b"prompt,answer\na,\\sqrt{2}\nb,12", Options())
root, twelve = (row.task().data for row in parsed.rows)
score = SCORERS[parsed.scorer]
print(parsed.scorer, score(r"\boxed{\sqrt{2}}", root), score(r"\boxed{13}", twelve))
print("sympy" in sys.modules, psutil.Process().children())
"""
    assert python(code).split() == ["math", "True", "False", "False", "[]"]
