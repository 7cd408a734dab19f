"""The SDK's venv and cache, and tidying that stays in its folder."""

import os
import time
import zipfile

import pytest
from jobs import Job

from kernelproof.jobs.hygiene import hand_back, prune

DAY_S = 86400


@pytest.fixture
def trap(tmp_path):
    """A folder with every kind of link to one beside it."""
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    for folder in (inside / "deep", outside):
        folder.mkdir(parents=True)
    for file in (inside / "deep/old", outside / "file", outside / "twin"):
        file.touch()
        os.utime(file, (0, 0))
    (inside / "to-folder").symlink_to(outside)
    (inside / "deep/to-file").symlink_to(outside / "file")
    (inside / "to-nothing").symlink_to(outside / "nothing")
    (inside / "twin").hardlink_to(outside / "twin")
    return inside, outside


def test_pruning_takes_what_is_unread_for_14_days_and_follows_no_link(trap):
    inside, outside = trap
    now = time.time()
    for name, days in (("read", 13), ("unread", 15)):
        (inside / name).touch()
        os.utime(inside / name, (now - days * DAY_S, 0))
    assert prune(inside, now) == 3
    assert sorted(path.name for path in inside.iterdir()) == ["deep", "read", "to-folder", "to-nothing"]
    prune(inside, now + 99 * DAY_S)
    assert sorted(path.name for path in outside.iterdir()) == ["file", "twin"]


@pytest.mark.skipif(os.geteuid(), reason="only root can change an owner")
def test_handing_back_follows_no_link(trap):
    inside, outside = trap
    hand_back(inside, (1234, 1234))
    assert {path.lstat().st_uid for path in (outside, *outside.iterdir())} == {0}
    assert {(inside / name).lstat().st_uid for name in ("deep", "deep/old", "deep/to-file", "to-folder")} == {1234}


@pytest.mark.slow
def test_only_the_nightly_writes_the_cache_and_the_others_read_it(tmp_path):
    (index := tmp_path / "index/tinysdk").mkdir(parents=True)
    (index / "index.html").write_text('<a href="tinysdk-1.0-py3-none-any.whl">tinysdk-1.0-py3-none-any.whl</a>')
    with zipfile.ZipFile(wheel := index / "tinysdk-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("tinysdk.py", "")
        archive.writestr("tinysdk-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tinysdk\nVersion: 1.0\n")
        archive.writestr(
            "tinysdk-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tinysdk-1.0.dist-info/RECORD", "")
    (cache := tmp_path / "cache").mkdir()
    (cache / "stale").touch()
    os.utime(cache / "stale", (0, 0))
    text = f"""
sdk: {{install: tinysdk==1.0, index: "{index.parent.as_uri()}", cache: cache}}
steps: [{{name: use, run: python -c 'import tinysdk'; test ! -e $VIRTUAL_ENV/mark; touch $VIRTUAL_ENV/mark}}]
"""
    job, offline = Job(tmp_path), {"PIP_INDEX_URL": (tmp_path / "none").as_uri(), "PIP_CONFIG_FILE": os.devnull}
    for event, cached in (("pull_request", "stale"), ("nightly", wheel.name)):
        assert job.run(text, "--step", "use", KERNELPROOF_EVENT=event, **offline) == 0, job.stderr
        assert [path.name for path in cache.iterdir()] == [cached]
    wheel.unlink()
    assert job.run(text, "--step", "use", KERNELPROOF_EVENT="pull_request", **offline) == 0, job.stderr
