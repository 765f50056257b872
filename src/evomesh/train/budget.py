"""What a run has spent of its budget of tokens, and whether more work fits."""

from pydantic import BaseModel


class Spending(BaseModel):
    """It is part of a checkpoint. Work is expected to cost as much as it did last time."""

    tokens: int = 0
    last_work: int = 0  # of a step of RL, or of an update in epochs
    last_validation: int = 0

    def add_work(self, tokens: int) -> None:
        self.tokens += tokens
        self.last_work = tokens

    def add_validation(self, tokens: int) -> None:
        self.tokens += tokens
        self.last_validation = tokens

    def exhausts(self, budget: int | None) -> bool:
        """Whether more work, and the validation after it, would go over the budget."""
        return budget is not None and self.tokens + self.last_work + self.last_validation > budget

    def share_of(self, budget: int | None) -> float:
        return min(self.tokens / budget, 1.0) if budget else 0.0
