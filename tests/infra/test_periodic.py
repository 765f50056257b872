import asyncio

from evomesh.infra.service.periodic import PeriodicTask
from tests.support.broker import until


async def test_a_chore_logs_an_unexpected_error_and_goes_on(caplog):
    rounds = []

    async def work():
        rounds.append(None)
        raise KeyError("surprise")

    running = asyncio.create_task(PeriodicTask(work, every=0.01).run())
    await until(lambda: running.done() or len(rounds) > 1)
    assert running.cancel()
    assert "KeyError: 'surprise'" in caplog.text
