"""The imitation that both trainers are given: one step is an epoch over a sample of Banking77's training rows."""

import csv
import io
from dataclasses import dataclass
from random import Random

from benchmarks._data import public_file
from benchmarks.banking import SOURCE

_ROWS = 320
BATCH_SIZE = 16  # rows in one update. It and the rank are what evomesh plans for the whole file.
LORA_RANK = 16


@dataclass(frozen=True)
class SftWork:
    rows: list[tuple[str, str]]  # questions and their intents


def banking_sample() -> SftWork:
    text = public_file("banking77/train.csv", f"{SOURCE}/train.csv").decode()
    rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(io.StringIO(text, newline=""))]
    return SftWork(Random(0).sample(rows, _ROWS))
