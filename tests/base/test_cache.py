import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import planc
from planc.base import cache as cache_module
from planc.base.cache import list_entries, open_cache
from planc.base.deadline import DeadlineExceeded, limit_time, parse_duration, suspend_deadline
from planc.base.notes import gathering
from planc.base.progress import progress
from planc.cli import main


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANC_CACHE_DIR", str(tmp_path))
    return open_cache()


def test_entries_outlive_the_run_and_scopes_are_separate(cache):
    cache.narrow("model").store("key", [1])
    assert open_cache().narrow("model").get_or_compute("key", list) == [1]
    assert open_cache().narrow("other").load("key") is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-3], lambda data: data.replace(b"ue", b"oo")])
def test_a_damaged_entry_is_recomputed(cache, damage):
    cache.store("key", "value")
    [path] = list_entries(cache.directory)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get_or_compute("key", lambda: "new") == "new"
    assert cache.load("key") == "new"


def test_the_least_recently_used_entries_are_evicted(cache, monkeypatch):
    for key in "abc":
        cache.store(key, bytes(1000))
    for path in list_entries(cache.directory):
        os.utime(path, (0, 0))
    cache.load("a")
    monkeypatch.setattr(cache_module, "MAX_BYTES", 2500)
    cache.store("d", bytes(1000))
    assert [key for key in "abcd" if cache.load(key)] == ["a", "d"]


def test_concurrent_writers_leave_whole_entries(cache):
    def store_and_load(value):
        cache.store("key", [value] * 10_000)
        return len(set(cache.load("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(store_and_load, range(40))) == {1}


def test_it_is_private_and_distrusts_what_others_could_write(cache):
    assert stat.S_IMODE(cache.directory.stat().st_mode) == 0o700
    cache.store("key", 1)
    cache.directory.chmod(0o777)
    assert open_cache().load("key") is None
    assert stat.S_IMODE(cache.directory.stat().st_mode) == 0o700


def test_an_unusable_directory_only_disables_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PLANC_CACHE_DIR", str(tmp_path / "file"))
    with gathering() as notes:
        assert open_cache().get_or_compute("key", lambda: 1) == 1
    assert "is not used" in notes[0]


def test_the_command_clears_only_its_own_files(cache, capsys):
    cache.store("key", 1)
    (cache.directory / "notes.txt").touch()
    assert main(["cache", "clear"]) == 0
    assert "1 entries" in capsys.readouterr().out
    assert [path.name for path in cache.directory.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("duration", "seconds"), [("90s", 90), ("20m", 1200), ("2H", 7200), ("1h 30min", 5400), ("45", 45), (1.5, 1.5)]
)
def test_durations(duration, seconds):
    assert parse_duration(duration) == seconds


@pytest.mark.parametrize("duration", ["", "0s", "-5m", "5ms", "soon", "3d", "nan"])
def test_bad_durations(duration):
    with pytest.raises(planc.InputError, match="90s, 20m or 2h"):
        parse_duration(duration)


def test_loops_stop_at_the_earliest_deadline_unless_it_is_suspended():
    with limit_time(-1), limit_time(100):
        with suspend_deadline():
            assert list(progress([1], "")) == [1]
        with pytest.raises(DeadlineExceeded):
            list(progress([1], ""))
