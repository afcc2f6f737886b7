"""Each fault ends in right state (`Bench.serve` checks it), a log line and a counter."""

import errno
import os
import shutil
import stat
import threading
from types import SimpleNamespace

import pytest
from blake3 import blake3

from preheat.cache.context import CacheContext
from preheat.cache.snapshot.folder import inspect
from preheat.cache.tiers import disk, read_ahead
from preheat.cache.tiers.registry import open_tiers
from preheat.config import Settings
from tests.support.pages import Bench, pages

PROMPT = pages(96, 1)  # three files


def opened(folder, **options):
    return Bench(100, disk=1000, folder=folder, **options)


@pytest.fixture
def files(tmp_path):
    """The prompt's files, in order."""
    with opened(tmp_path) as bench:
        bench.serve("a", PROMPT)
    return sorted(tmp_path.rglob("*.snapshot"), key=lambda path: inspect(path)[0].run.token_start)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "hollow": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "version altered": lambda path: flip(path, 9),
    "tokens altered": lambda path: flip(path, 200),
    "state altered": lambda path: flip(path, -1000),
}


@pytest.mark.parametrize("running", [False, True], ids=["before start-up", "while running"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_the_others_are_kept(tmp_path, files, caplog, damage, running):
    if not running:
        DAMAGE[damage](files[1])
    with opened(tmp_path) as bench:
        if running:
            DAMAGE[damage](files[1])
        assert bench.serve("a", PROMPT[:1024]) == 512
        assert bench.faults() == {"damaged": 1}
        assert f"{files[1]} is damaged" in caplog.text
        assert [path.exists() for path in files] == [True, False, True]
        assert bench.serve("a", PROMPT) == len(PROMPT)  # the file after the gap is back in use
    with opened(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)
        assert bench.faults() == {}


def test_a_file_swapped_for_another_intact_one_is_noticed(tmp_path, files):
    with opened(tmp_path) as bench:
        shutil.copyfile(files[2], files[1])
        assert bench.serve("a", PROMPT) == 512
        assert bench.faults() == {"damaged": 1}


def test_when_the_longest_match_is_damaged_the_next_longest_is_used(tmp_path):
    base = pages(2, 1)
    with opened(tmp_path) as bench:
        bench.serve("a", [*base, 1, 2, 3, 9])
        known = set(tmp_path.rglob("*.snapshot"))
        bench.serve("a", [*base, 1, 2, 3, 4, 5, 9])
    [longest] = set(tmp_path.rglob("*.snapshot")) - known
    flip(longest, -100)
    with opened(tmp_path) as bench:
        assert bench.serve("a", [*base, 1, 2, 3, 4, 5, 6]) == 35


def test_a_folder_deleted_under_a_running_server_fills_again(tmp_path, files, caplog):
    with opened(tmp_path) as bench:
        shutil.rmtree(tmp_path)
        assert bench.serve("a", PROMPT) == 0
        assert bench.faults().keys() == {"missing"}
        assert "has disappeared" in caplog.text
    with opened(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)


def test_a_write_that_was_cut_short_is_cleared_away(tmp_path, files, caplog):
    partial = files[2].rename(f"{files[2]}.partial")
    with opened(tmp_path) as bench:
        assert bench.cached("a", PROMPT) == 1024
        assert bench.faults() == {"unfinished_writes": 1}
    assert "cut short" in caplog.text
    assert not partial.exists()


def test_foreign_files_are_never_touched(tmp_path, files, caplog):
    inside = files[0].parent
    (tmp_path / "photos").mkdir()
    foreign = [
        tmp_path / "notes.txt",
        inside / "notes.snapshot",
        inside / "a.partial",
        tmp_path / "photos" / files[0].name,
    ]
    for path in foreign:
        path.write_text("mine")
    link = inside / f"{'0' * 32}.snapshot"
    link.symlink_to(foreign[0])
    with Bench(100, disk=10, folder=tmp_path, max_age=1) as bench:
        bench.serve("a", PROMPT)
        bench.cache.purge(None)
        assert bench.faults() == {"foreign_files": 5}
    assert "is not a snapshot, and is left alone" in caplog.text
    assert [path.read_text() for path in [*foreign, link]] == ["mine"] * 5


def test_a_newer_format_is_left_alone(tmp_path, files, caplog):
    size, data = inspect(files[2])[0].size, bytearray(files[2].read_bytes())
    data[8] = 2
    data[size - 32 : size] = blake3(bytes(data[: size - 32])).digest()
    files[2].write_bytes(data)
    with opened(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == 1024
        assert bench.faults() == {"newer_format": 1}
    assert "format version 2" in caplog.text
    assert files[2].read_bytes() == data


def test_a_second_process_reads_until_it_can_write(tmp_path, files, caplog):
    first = opened(tmp_path)
    with opened(tmp_path) as second:
        assert second.serve("a", PROMPT) == len(PROMPT)
        second.serve("a", pages(2, 2))
        assert second.faults() == {"folder_in_use": 1}
        assert "another preheat process" in caplog.text
        assert set(tmp_path.rglob("*.snapshot")) == set(files)

        first.serve("a", pages(2, 3))
        first.cache.close()
        second.disk.maintain()
        assert second.serve("a", pages(2, 3)) == 32
        second.serve("a", pages(2, 4))
    with opened(tmp_path) as third:
        assert third.cached("a", pages(2, 4)) == 32


def test_a_read_only_disk_still_gives_hits(tmp_path, files, monkeypatch, caplog):
    real = os.open

    def read_only(path, flags, *rest, **named):  # permissions would not stop root
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", read_only)
    with opened(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)
        assert bench.serve("a", pages(2, 2)) == 0
        assert bench.faults() == {"write_errors": 1}
    assert "Read-only file system" in caplog.text
    assert set(tmp_path.rglob("*.snapshot")) == set(files)


def test_a_full_disk_loses_nothing_and_recovers(tmp_path, files, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with opened(tmp_path) as bench:
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", full)
            bench.serve("a", pages(2, 2))
        assert bench.faults() == {"write_errors": 1}
        assert "No space left on device" in caplog.text
        assert set(files[0].parent.iterdir()) == set(files)
        bench.serve("a", pages(2, 2))
    with opened(tmp_path) as bench:
        assert (bench.cached("a", PROMPT), bench.cached("a", pages(2, 2))) == (len(PROMPT), 32)


def test_starting_on_a_full_disk_evicts_nothing(tmp_path, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    [tier] = open_tiers(Settings(cache_dir=tmp_path, ram_cache=0), CacheContext(), {0})
    tier.close()
    assert all(path.exists() for path in files)


def test_writes_are_dropped_and_counted_when_the_disk_cannot_keep_up(tmp_path, monkeypatch, caplog):
    with Bench(4, disk=1000, folder=tmp_path, queue_bytes=1) as bench:
        go_on, write = threading.Event(), bench.disk.folder.write
        monkeypatch.setattr(bench.disk.folder, "write", lambda *what: (go_on.wait(), write(*what)))
        for seed in range(4):
            bench.serve("a", pages(4, seed), save=False)
        assert bench.faults() == {"dropped_writes": 2}
        assert "cannot keep up" in caplog.text
        assert not bench.pool.offload.advance(wait=True)  # the last one is in no one's way, so it waits
        assert bench.serve("a", pages(4, 0), save=False) == 64  # from the queue
        go_on.set()


@pytest.mark.parametrize("fault", ["slow_reads", "read_errors"])
def test_a_read_that_hangs_or_fails_is_a_miss_and_the_file_stays(tmp_path, files, monkeypatch, fault):
    over = threading.Event()

    def load(path):
        over.wait(None if fault == "slow_reads" else 0)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(disk, "load", load)
    if fault == "slow_reads":
        monkeypatch.setattr(read_ahead, "_MAX_TIMEOUT_SECONDS", 0.01)
    with opened(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == 0
        assert bench.faults().keys() == {fault}
        over.set()
    assert all(path.exists() for path in files)


def test_files_and_folders_are_private(tmp_path):
    with opened(tmp_path / "new") as bench:
        bench.serve("../a", pages(1, 1))
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")] == [0] * 4
