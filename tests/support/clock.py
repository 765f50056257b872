"""Moving the clock of the services that run in the test's process."""

from datetime import datetime

from evomesh.core import clock


def shift_clock(monkeypatch, offset):
    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + offset

    monkeypatch.setattr(clock, "datetime", ShiftedDatetime)
