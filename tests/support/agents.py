"""Talking to the controller."""

from tests.support.broker import until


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
