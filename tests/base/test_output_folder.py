import pytest

from planc.base.errors import InputError
from planc.base.output_folder import LISTING, replacing_outputs


def write(folder, *inputs, **files):
    with replacing_outputs(folder, *inputs) as scratch:
        for name, text in files.items():
            (scratch / name).write_text(text)


def held(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != LISTING}


def test_a_run_replaces_the_last_one_and_leaves_other_files(tmp_path):
    write(tmp_path, a="1", b="1")
    (tmp_path / "mine").write_text("1")
    write(tmp_path, b="2", c="2")
    assert held(tmp_path) == {"b": "2", "c": "2", "mine": "1"}


@pytest.mark.parametrize(("name", "cause"), [("a", "was changed"), ("c", "not from an earlier run")])
def test_nothing_moves_if_a_users_file_is_in_the_way(tmp_path, name, cause):
    write(tmp_path, a="1", b="1")
    (tmp_path / name).write_text("mine")
    before = held(tmp_path)
    with pytest.raises(InputError, match=cause):
        write(tmp_path, b="2", c="2")
    assert held(tmp_path) == before


def test_an_earlier_output_that_is_now_an_input_stays(tmp_path):
    write(tmp_path, a="1")
    with pytest.raises(InputError, match="overwrite the input"):
        write(tmp_path, tmp_path / "a", b="2")
    assert held(tmp_path) == {"a": "1"}
