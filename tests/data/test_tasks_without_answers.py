"""Files of prompts for a judge, as people save them."""

import json
from pathlib import Path

import pytest

from evomesh.cli.main import parser
from evomesh.cli.task_files import read_files

PROMPTS = ["How do I, say, pay?", 'Is "it" here; or not?', "Où est-ce ?"]
QUOTED = ['"' + prompt.replace('"', '""') + '"' for prompt in PROMPTS]
FILES = {
    "from Excel": ("\ufeffPrompt\r\n" + "\r\n".join(QUOTED), []),
    "one column without quotes": ("question\n" + "\n".join(PROMPTS) + "\n\n", []),
    "no header": ("\n".join(PROMPTS), ["--header", "prompt"]),
    "an empty column of answers": ("id;question;answer\n" + "".join(f"7;{each};\n" for each in QUOTED), []),
    "answers to ignore": ("question,answer\n" + "".join(f"{each},yes\n" for each in QUOTED), ["--prompts-only"]),
    "a list of texts": (json.dumps(PROMPTS), []),
    "chats": ("\n".join(json.dumps({"messages": [{"role": "user", "content": each}]}) for each in PROMPTS), []),
}


def read(text, flags):
    Path("file").write_bytes(text.encode())
    return read_files(parser().parse_args(["train", "--tasks", "file", "--judge", "large", *flags])).tasks


@pytest.mark.parametrize(("text", "flags"), FILES.values(), ids=FILES)
def test_prompts_are_read_whole(text, flags):
    tasks = read(text, flags)
    assert tasks.scorer == "none"
    assert [(row.texts(), row.answer) for row in tasks.rows] == [([prompt], None) for prompt in PROMPTS]


def test_a_file_with_answers_keeps_them_and_its_scorer():
    tasks = read("question,answer\nOne?,1\nTwo?,2\n", [])
    assert (tasks.scorer, [row.answer for row in tasks.rows]) == ("number", ["1", "2"])
