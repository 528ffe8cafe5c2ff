"""Each exercise's stub, its folded solution, and the mistakes that its check claims to know."""

import nbformat
import pytest

from companion import CompanionError
from companion.course import exercises
from companion.course.paths import lessons

BY_LESSON = [exercises.solutions(nbformat.read(path, 4)) for path in lessons()[1:]]
EXERCISES = {
    cell.source.rpartition("check(")[2].removesuffix(")"): (cell, solution)
    for found in BY_LESSON
    for cell, solution in found
}
# Each is the solution with one slip in it, and some words of the guess that it should draw.
SLIPS = [
    ("lost_characters", ", add_special_tokens=False", "", "start token"),
    ("lost_characters", "set(text) - set", "set(text) & set", "survive"),
    ("best_merge", "+= count", "+= 1", "Weigh"),
    ("best_merge", "zip(word, word[1:], strict=False)", "sorted({*zip(word, word[1:])})", "twice"),
    ("rows_needed", "max(rows, max(new_ids) + 1)", "rows + len(new_ids)", "unused"),
    ("rows_needed", "max(rows, max(new_ids) + 1)", "max(new_ids) + 1", "shrinks"),
    ("rows_needed", " + 1", "", "count from 0"),
    ("rows_to_train", "return {", "return {'embed_tokens': new_ids} or {", "no layer"),
    ("rows_to_train", "else [embedding, head]", "else [embedding]", "untied"),
    ("rows_to_train", "head.weight is embedding.weight", "head is embedding", "follows the tie"),
    ("answer_labels", "attention_mask == 0", "input_ids == 0", "end token"),
    ("answer_labels", "masked_fill(", "masked_fill_(", "Clone"),
    ("answer_labels", ":length]", ": length + 1]", "shift"),
    ("read_the_log", "not math.isfinite(grad_norm)", "math.isnan(grad_norm)", "Infinity"),
    ("read_the_log", "isfinite(grad_norm)", "isfinite(loss)", "whatever the loss"),
    ("position_ids", ".clamp(min=0)", "", "-1"),
    ("position_ids", " - 1", "", "not 1"),
    ("prefix_size", "* key_heads", "* heads", "share"),
    ("prefix_size", "* 2 ", "", "value"),
    ("kept_columns", " if column in names", "", "kwargs"),
    ("kept_columns", '"label",', '"label", "labels",', "Not even labels"),
    ("accumulated_loss", ', reduction="sum"', "", "twice"),
    ("accumulated_loss", "labels[:, 1:]", "labels[:, :-1]", "should give"),
    ("accumulated_loss", ', reduction="sum") / num_items_in_batch', ")", "own mean"),
    ("accumulated_loss", '"sum")', '"sum").item()', "graph"),
    ("bits_per_byte", ".encode()", "", "characters"),
    ("bits_per_byte", " / math.log(2)", "", "nats"),
    ("shared_rows", '"▁", "Ġ"', '"Ġ", "▁"', "no space"),
    ("shared_rows", "new_id: old[token]", "old[token]: new_id", "Turn it round"),
    ("scored_per_row", "[:, 1:]", "", "first token"),
    ("idle_weights", "weight.grad is None", "weight.grad is None or not weight.grad.any()", "LoRA"),
    ("idle_weights", " or weight not in held", "", "does not hold"),
    ("idle_weights", "weight.requires_grad and ", "", "frozen"),
]


def answer(name, code):
    exec(code, names := {})
    return names[name]


def test_every_lesson_has_exercises_and_every_exercise_a_slip():
    assert all(2 <= len(found) <= 3 for found in BY_LESSON)
    assert {name for name, *_ in SLIPS} == set(EXERCISES)


@pytest.mark.parametrize("name", EXERCISES)
def test_the_stub_is_not_attempted_and_the_solution_is_right(name, capsys):
    cell, solution = EXERCISES[name]
    exec(cell.source, {})
    assert capsys.readouterr().out == cell.outputs[0].text == f"{name}: not attempted.\n"
    assert exercises.mark(answer(name, solution)) == "Correct."


@pytest.mark.parametrize(("name", "right", "wrong", "guess"), SLIPS)
def test_a_slip_is_caught_and_guessed(name, right, wrong, guess):
    slipped = answer(name, EXERCISES[name][1].replace(right, wrong))
    verdict = exercises.mark(slipped)
    assert verdict.startswith("Not yet.") and guess in verdict
    exercises.check(slipped)  # Run All goes on
    with pytest.raises(AssertionError):
        exercises.check(slipped, must_pass=True)


def test_an_answer_that_crashes_or_returns_nothing_or_was_renamed():
    assert "ZeroDivisionError" in exercises.mark(
        answer("rows_needed", "def rows_needed(*_): 1 / 0")
    )
    assert "`return`" in exercises.mark(answer("rows_needed", "def rows_needed(*_): pass"))
    with pytest.raises(CompanionError, match="Keep the name"):
        exercises.mark(answer("compare", "def compare(): pass"))
