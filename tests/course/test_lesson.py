import pytest

from companion.course import retraining
from companion.course.lab import copy_lessons
from companion.course.lesson import expect_error
from companion.course.paths import lessons


def test_expect_error_accepts_only_the_named_failure(capsys):
    with expect_error(ZeroDivisionError, "zero"):
        _ = 1 / 0
    assert capsys.readouterr().out == "ZeroDivisionError: division by zero\n"
    with pytest.raises(AssertionError, match="but it ran"), expect_error(Exception, ""):
        pass
    with pytest.raises(ZeroDivisionError), expect_error(ZeroDivisionError, "another message"):
        _ = 1 / 0


def test_a_measured_run_is_stopped_at_its_limit(portuguese):
    texts = [f"{n} {text}" for n in range(20) for text in portuguese]
    cost = retraining.measure(retraining.llama_tokenizer(), texts, 8000, 50, 120)
    assert not cost.finished
    assert cost.megabytes > 50


def test_copying_the_lessons_keeps_edits_and_restores_what_is_missing(tmp_path):
    said = []
    copy_lessons(tmp_path, said.append)
    edited, deleted = (tmp_path / path.name for path in lessons()[:2])
    edited.write_text("my notes")
    deleted.unlink()
    copy_lessons(tmp_path, said.append)
    assert edited.read_text() == "my notes"
    assert deleted.read_bytes() == lessons()[1].read_bytes()
    assert len(said) == 1 and edited.name in said[0]
