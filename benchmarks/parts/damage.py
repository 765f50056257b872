"""Damaging the stored weights of runs that are training."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import httpx2

from benchmarks.parts.audit import WEIGHTS
from evomesh.contracts.workers import attempt_folder
from evomesh.core.errors import EvomeshError
from evomesh.infra.storage.artifacts import Artifacts

_PATIENCE_SECONDS = 20


class Damage:
    """Only to runs whose right weights are known. Each method returns whether it found a file in time."""

    def __init__(self, http: httpx2.AsyncClient, artifacts: Artifacts) -> None:
        self._http = http
        self._artifacts = artifacts
        self.with_damaged_weights: set[str] = set()

    async def checkpoint(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for run in await self._training():
                folder = f"{attempt_folder(run['id'], run['attempt'])}/checkpoint-{run['current_epoch']}"
                if run["current_epoch"] < run["total_epochs"] and await asyncio.to_thread(self._zero, folder):
                    return True
            await asyncio.sleep(0.1)
        return False

    async def final_weights(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        folders: dict[str, str] = {}
        while time.monotonic() < deadline:
            for run in await self._training():
                folders[run["run_id"]] = f"{attempt_folder(run['id'], run['attempt'])}/model"
            for run_id, folder in folders.items():
                if await asyncio.to_thread(self._zero, folder):
                    self.with_damaged_weights.add(run_id)
                    return True
            await asyncio.sleep(0.05)
        return False

    async def _training(self) -> list[dict[str, Any]]:
        with suppress(httpx2.HTTPError):
            answer = await self._http.get("/agentgym/train/jobs", params={"status": "running"})
            runs = answer.raise_for_status().json()["jobs"]
            return [run for run in runs if run["run_id"].startswith("shaken") and run["total_epochs"]]
        return []

    def _zero(self, folder: str) -> bool:
        """The file's end, where only its checksum can tell."""
        with suppress(OSError, EvomeshError):
            if "sha256.json" in self._artifacts.names(folder):
                key = f"{folder}/{WEIGHTS}"
                self._artifacts.write(key, self._artifacts.read(key)[:-1024] + bytes(1024))
                return True
        return False
