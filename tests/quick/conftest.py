"""`make test-quick`: the tests that need neither PyTorch nor a download."""

import sys

import pytest

import skerry
from support import STORED_MODEL


@pytest.fixture(autouse=True)
def without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.fixture(scope="session")
def stored():
    return skerry.load(STORED_MODEL)
