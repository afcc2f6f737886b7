"""Each fault of the disk must end in a log line, a counter, and the right KV, which `Bench.serve` checks."""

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

TOKENS_PER_FILE = 512
PROMPT = pages(96, 1)
"""This prompt fills three files."""
VERSION_OFFSET = 8
CHECKSUM_BYTES = 32


def open_bench(folder):
    """Starts a cache on this folder, with room for everything."""
    return Bench(device=100, disk=1000, folder=folder)


@pytest.fixture
def files(tmp_path):
    """Stores `PROMPT` in the test's folder, and gives its three files in order."""
    with open_bench(tmp_path) as bench:
        bench.serve("a", PROMPT)
    return sorted(tmp_path.rglob("*.snapshot"), key=lambda path: inspect(path)[0].run.token_start)


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def os_error(number):
    return OSError(number, os.strerror(number))


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "hollow": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "version altered": lambda path: flip_bit(path, VERSION_OFFSET + 1),
    "tokens altered": lambda path: flip_bit(path, 200),
    "state altered": lambda path: flip_bit(path, -1000),
}


@pytest.mark.parametrize("while_running", [False, True], ids=["before start-up", "while running"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_the_others_are_kept(tmp_path, files, caplog, damage, while_running):
    if not while_running:
        DAMAGE[damage](files[1])
    with open_bench(tmp_path) as bench:
        if while_running:
            DAMAGE[damage](files[1])
        assert bench.serve("a", PROMPT[: 2 * TOKENS_PER_FILE]) == TOKENS_PER_FILE
        assert bench.disk_faults() == {"damaged": 1}
        assert f"{files[1]} is damaged" in caplog.text
        assert [path.exists() for path in files] == [True, False, True]
        assert bench.serve("a", PROMPT) == len(PROMPT)  # The gap is filled, so the file after it is back in use.
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)
        assert bench.disk_faults() == {}


def test_a_file_that_was_swapped_for_another_intact_one_counts_as_damaged(tmp_path, files):
    with open_bench(tmp_path) as bench:
        shutil.copyfile(files[2], files[1])
        assert bench.serve("a", PROMPT) == TOKENS_PER_FILE
        assert bench.disk_faults() == {"damaged": 1}


def test_when_the_longest_match_is_damaged_the_next_longest_is_used(tmp_path):
    opening = pages(2, 1)
    with open_bench(tmp_path) as bench:
        bench.serve("a", [*opening, 1, 2, 3, 9])
        earlier_files = set(tmp_path.rglob("*.snapshot"))
        bench.serve("a", [*opening, 1, 2, 3, 4, 5, 9])
    [longest_match_file] = set(tmp_path.rglob("*.snapshot")) - earlier_files
    flip_bit(longest_match_file, -100)
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", [*opening, 1, 2, 3, 4, 5, 6]) == len(opening) + 3


def test_a_folder_that_is_deleted_under_a_running_server_fills_again(tmp_path, files, caplog):
    with open_bench(tmp_path) as bench:
        shutil.rmtree(tmp_path)
        assert bench.serve("a", PROMPT) == 0
        assert bench.disk_faults().keys() == {"missing"}
        assert "has disappeared" in caplog.text
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)


def test_a_write_that_was_cut_short_is_deleted_at_start_up(tmp_path, files, caplog):
    unfinished = files[2].rename(f"{files[2]}.partial")
    with open_bench(tmp_path) as bench:
        assert bench.cached("a", PROMPT) == 2 * TOKENS_PER_FILE
        assert bench.disk_faults() == {"unfinished_writes": 1}
    assert "cut short" in caplog.text
    assert not unfinished.exists()


def test_foreign_files_survive_eviction_and_a_purge(tmp_path, files, caplog):
    tenant_folder = files[0].parent
    (tmp_path / "photos").mkdir()
    foreign = [
        tmp_path / "notes.txt",
        tenant_folder / "notes.snapshot",
        tenant_folder / "a.partial",
        tmp_path / "photos" / files[0].name,
    ]
    for path in foreign:
        path.write_text("mine")
    link = tenant_folder / f"{'0' * 32}.snapshot"
    link.symlink_to(foreign[0])
    with Bench(device=100, disk=10, folder=tmp_path, max_age=1) as bench:
        bench.serve("a", PROMPT)
        bench.cache.purge(None)
        assert bench.disk_faults() == {"foreign_files": 5}
    assert "is not a snapshot, and is left alone" in caplog.text
    assert [path.read_text() for path in [*foreign, link]] == ["mine"] * 5


def test_a_file_in_a_newer_format_is_left_alone(tmp_path, files, caplog):
    header, _ = inspect(files[2])
    checksum_offset = header.size - CHECKSUM_BYTES
    data = bytearray(files[2].read_bytes())
    data[VERSION_OFFSET] = 2
    data[checksum_offset : header.size] = blake3(bytes(data[:checksum_offset])).digest()
    files[2].write_bytes(data)
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == 2 * TOKENS_PER_FILE
        assert bench.disk_faults() == {"newer_format": 1}
    assert "format version 2" in caplog.text
    assert files[2].read_bytes() == data


def test_a_second_process_only_reads_the_folder_until_the_first_has_ended(tmp_path, files, caplog):
    first = open_bench(tmp_path)
    with open_bench(tmp_path) as second:
        assert second.serve("a", PROMPT) == len(PROMPT)
        second.serve("a", pages(2, 2))
        assert second.disk_faults() == {"folder_in_use": 1}
        assert "another preheat process" in caplog.text
        assert set(tmp_path.rglob("*.snapshot")) == set(files)

        first.serve("a", pages(2, 3))
        first.cache.close()
        second.disk.maintain()
        assert second.serve("a", pages(2, 3)) == 32
        second.serve("a", pages(2, 4))
    with open_bench(tmp_path) as third:
        assert third.cached("a", pages(2, 4)) == 32


def test_a_read_only_disk_still_gives_hits(tmp_path, files, monkeypatch, caplog):
    real_open = os.open

    def open_read_only(path, flags, *args, **kwargs):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise os_error(errno.EROFS)
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_read_only)  # File permissions would not stop root.
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == len(PROMPT)
        assert bench.serve("a", pages(2, 2)) == 0
        assert bench.disk_faults() == {"write_errors": 1}
    assert "Read-only file system" in caplog.text
    assert set(tmp_path.rglob("*.snapshot")) == set(files)


def test_a_full_disk_loses_no_file_and_is_written_again_once_it_has_room(tmp_path, files, monkeypatch, caplog):
    def fail_for_lack_of_space(*_):
        raise os_error(errno.ENOSPC)

    with open_bench(tmp_path) as bench:
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", fail_for_lack_of_space)
            bench.serve("a", pages(2, 2))
        assert bench.disk_faults() == {"write_errors": 1}
        assert "No space left on device" in caplog.text
        assert set(files[0].parent.iterdir()) == set(files)
        bench.serve("a", pages(2, 2))
    with open_bench(tmp_path) as bench:
        assert (bench.cached("a", PROMPT), bench.cached("a", pages(2, 2))) == (len(PROMPT), 32)


def test_starting_on_a_full_disk_evicts_nothing(tmp_path, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    [tier] = open_tiers(Settings(cache_dir=tmp_path, ram_cache=0), CacheContext(), model_tags={0})
    tier.close()
    assert all(path.exists() for path in files)


def test_writes_are_dropped_and_counted_when_the_disk_cannot_keep_up(tmp_path, monkeypatch, caplog):
    with Bench(device=4, disk=1000, folder=tmp_path, max_queued_bytes=1) as bench:
        may_write = threading.Event()
        real_write = bench.disk.folder.write

        def stalled_write(path, parts):
            may_write.wait()
            real_write(path, parts)

        monkeypatch.setattr(bench.disk.folder, "write", stalled_write)
        for seed in range(4):
            bench.serve("a", pages(4, seed), offload=False)
        assert bench.disk_faults() == {"dropped_writes": 2}
        assert "cannot keep up" in caplog.text
        assert not bench.pool.offload.advance(wait=True)  # No request needs the last prompt's room, so it waits.
        assert bench.serve("a", pages(4, 0), offload=False) == 64  # The first prompt is read from the write queue.
        may_write.set()


@pytest.mark.parametrize("fault", ["slow_reads", "read_errors"])
def test_a_read_that_hangs_or_fails_is_a_miss_and_the_file_stays(tmp_path, files, monkeypatch, fault):
    is_test_over = threading.Event()

    def faulty_load(path, buffers):
        if fault == "slow_reads":
            is_test_over.wait()
        raise os_error(errno.EMFILE)

    monkeypatch.setattr(disk, "load", faulty_load)
    if fault == "slow_reads":
        monkeypatch.setattr(read_ahead, "_MAX_TIMEOUT_SECONDS", 0.01)
    with open_bench(tmp_path) as bench:
        assert bench.serve("a", PROMPT) == 0
        assert bench.disk_faults().keys() == {fault}
        is_test_over.set()
    assert all(path.exists() for path in files)


def test_only_the_owner_can_access_the_files_and_folders(tmp_path):
    with open_bench(tmp_path / "new") as bench:
        bench.serve("../a", pages(1, 1))
    access_of_others = [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")]
    assert access_of_others == [0] * 4
