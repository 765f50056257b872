import pytest

from evomesh.model.kernels import library


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a machine that has no compiler."""
    monkeypatch.setattr(library, "load", lambda _: None)


@pytest.fixture(params=["kernels", "no-kernels"])
def with_and_without_kernels(request):
    if request.param == "no-kernels":
        request.getfixturevalue("without_kernels")
