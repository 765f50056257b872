"""What a test on uploaded tasks says beyond its score. `evomesh.gate.breakdown` computes it."""

from pydantic import BaseModel


class LabelScore(BaseModel):
    label: str
    tasks: int  # 0 for a label that only training tasks have
    correct: int


class Confusion(BaseModel):
    expected: str
    predicted: str
    count: int


class ReplyCount(BaseModel):
    reply: str  # shortened
    count: int


class LabelReport(BaseModel):
    """For a closed set of labels. Each wrong reply is either `confused` or `no_label`."""

    scores: list[LabelScore]  # every label, the worst first
    confused: int  # wrong replies that are a label
    confusions: list[Confusion]  # the most common confusions
    no_label: int  # wrong replies that are no label
    unfinished: int  # `no_label` replies that were cut off, or never closed their reasoning
    no_label_replies: list[ReplyCount]  # the most common `no_label` replies


class Breakdown(BaseModel):
    scorer: str
    tasks: int  # without episodes that met a fault, like the score
    correct: int
    trivial_guess: str  # the most common training answer, shortened
    trivial_success_rate: float  # of always replying with that answer
    labels: LabelReport | None = None
