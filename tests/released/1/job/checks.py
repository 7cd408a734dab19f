import os


def test_exported():
    assert os.environ["GREETING"] == "hello"


def test_known():
    raise ValueError("known")


def test_new():
    raise ValueError("new")
