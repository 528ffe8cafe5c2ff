import pytest

from companion import CompanionError
from companion.folders import whole_folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.txt").write_text("mine")
    return tmp_path / "out"


def test_replacing_takes_overwrite(out):
    with pytest.raises(CompanionError, match="--overwrite"), whole_folder(out):
        pass
    with whole_folder(out, overwrite=True) as folder:
        (folder / "new.txt").touch()
    assert sorted(path.name for path in out.parent.rglob("*")) == ["new.txt", "out"]


def test_an_interrupt_leaves_the_old_folder(out):
    with pytest.raises(KeyboardInterrupt), whole_folder(out, overwrite=True) as folder:
        (folder / "new.txt").touch()
        raise KeyboardInterrupt
    assert sorted(path.name for path in out.parent.rglob("*")) == ["old.txt", "out"]


def test_inputs_and_the_working_directory_are_never_replaced(out, monkeypatch):
    refused = pytest.raises(CompanionError, match="would delete")
    with refused, whole_folder(out, overwrite=True, inputs=[out / "old.txt"]):
        pass
    monkeypatch.chdir(out)
    with refused, whole_folder("..", overwrite=True):
        pass
    assert (out / "old.txt").read_text() == "mine"


@pytest.mark.parametrize(("name", "message"), [("old.txt", "is a file"), ("old.txt/x", "Cannot")])
def test_unwritable_places(out, name, message):
    with pytest.raises(CompanionError, match=message), whole_folder(out / name):
        pass
