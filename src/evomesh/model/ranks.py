"""The processes that train one run together, as `torchrun` starts them. Usually there is just one."""

import os
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from evomesh.model import hardware

T = TypeVar("T")
Item = TypeVar("Item")

# Ranks wait for the next run inside a collective, so that may not time out. torchrun notices a dead one.
FOREVER = timedelta(3650)


def backends() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @staticmethod
    def join() -> "Ranks":
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return ALONE
        if torch.cuda.is_available():
            torch.cuda.set_device(hardware.device())
        dist.init_process_group(backends(), timeout=FOREVER)
        return Ranks(dist.get_rank(), dist.get_world_size())

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. Neighbours stay together, because they share prefixes."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank works, and gets all results. If one fails all do, so none is left waiting for another."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, _picklable(error)))
            raise
        dist.all_gather_object(outcomes, (result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def split(self, items: Sequence[Item], work: Callable[[Sequence[Item]], Sequence[T]]) -> list[T]:
        """Every rank works on its share, and gets the results for all items."""
        shares = self.each(lambda: work(self.share(items)))
        return [result for share in shares for result in share]

    def on_all(self, work: Callable[[], T]) -> T:
        """Every rank does the same work, and all get the first rank's result."""
        return self.each(work)[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Only the first rank works, and all get its result."""
        (result,) = self.on_all(lambda: [work()] if self.rank == 0 else [])
        return result

    def broadcast(self, message: Any = None) -> Any:
        """Every rank gets the first rank's message."""
        return self.on_all(lambda: message)

    def sum_gradients(self, parameters: Collection[Tensor]) -> None:
        def fill_missing() -> None:
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        self.each(fill_missing)
        if self.size > 1:
            for parameter in parameters:
                dist.all_reduce(parameter.grad)


ALONE = Ranks()


def _picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # noqa: BLE001 (whatever the reason, it can't be sent to another rank)
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
