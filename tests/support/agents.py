"""Talking to the controller."""

from pathlib import Path

from tests.support.broker import until

# The test asks about two subjects, and a file says which of them are taught.
SCHOOL = """
from pathlib import Path
from evomesh import Environment, Feedback

ANSWERS = {"rope": "cave", "map": "hut"}

class School(Environment):
    max_new_tokens = 3

    def tasks(self):
        taught = Path("lessons").read_text().split()
        test = [[subject, -n] for subject in ANSWERS for n in range(1, 21)]
        return {"train": [[subject, n] for subject in taught for n in range(40)], "test": test}

    def reset(self, task):
        self.answer = ANSWERS[task[0]]
        return task[0]

    def step(self, reply):
        return Feedback(reward=reply.strip() == self.answer, done=True)

    def solution(self, task):
        return [ANSWERS[task[0]]]
"""


async def report(outsider, values, **agent):
    for value in values:
        await outsider.send("fitness.reported", {"environment": "fetch", "fitness": value} | agent)
    await outsider.drained("evo-controller", "fitness.reported")


async def listed(mesh, kind, **query):
    return (await mesh.controller.http.get(f"/agentgym/{kind}", params=query)).raise_for_status().json()[kind]


async def order(mesh, path, **body):
    return (await mesh.controller.http.post(f"/agentgym/{path}", json=body)).raise_for_status().json()


def decided(mesh, reason, run_id=None):
    """Waits for such a decision."""

    async def find():
        found = await listed(mesh, "decisions", limit=500)
        return next((one for one in found if one["reason"] == reason and run_id in (None, one["run_id"])), None)

    return until(find)


async def teach(mesh, outsider, run_id, lessons, **more):
    Path("school.py").write_text(SCHOOL)
    Path("lessons").write_text(lessons)
    fields = {"algorithm": "sft", "steps": 30, "batch_size": 8, "learning_rate": 0.01, "eval_tasks": 40}
    await mesh.train(run_id, environment="school", **fields | more)
    await outsider.wait("train.completed", run_id)
    await outsider.drained("evo-controller", "train.completed")
