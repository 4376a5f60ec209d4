import pytest

from unbluff.errors import InputError
from unbluff.jobs.atomic_io import create_locked_directory
from unbluff.jobs.executor import Executor


def test_map_items_recomputes_a_truncated_record_and_separates_keys(tmp_path):
    computed_batches = []

    def compute_squares(items):
        computed_batches.append(list(items))
        return [item**2 for item in items]

    def run_step(key):
        return list(Executor(tmp_path).map_items("Squaring", compute_squares, [10, 11, 12], int, key))

    run_step("one")
    (journal,) = tmp_path.glob("cache/*")
    journal.write_bytes(journal.read_bytes()[:-2])  # "144" is now "14", which is still a number
    assert run_step("one") == run_step("one") == run_step("other") == [100, 121, 144]
    assert computed_batches == [[10, 11, 12], [12], [10, 11, 12]]


def test_map_items_computes_only_uncached_items(tmp_path):
    computed_batches = []

    def compute_squares(items):
        computed_batches.append(list(items))
        return [item**2 for item in items]

    def run_step(items):
        assert list(Executor(tmp_path).map_items("Squaring", compute_squares, items, int, "key")) == [
            n**2 for n in items
        ]

    run_step([2, 4])
    run_step([5, 4, 3, 5, 2])
    run_step([3, 2])
    (journal,) = tmp_path.glob("cache/*")
    journal.write_bytes(journal.read_bytes().replace(b" 16\n", b" \0\0\n"))  # as after a power cut
    run_step([2, 3, 4, 5])
    run_step([2, 3, 4, 5])
    assert computed_batches == [[2, 4], [5, 3], [4]]


def test_directory_cannot_be_locked_twice(tmp_path):
    with (
        create_locked_directory(tmp_path),
        pytest.raises(InputError, match="Another run"),
        create_locked_directory(tmp_path),
    ):
        pass
