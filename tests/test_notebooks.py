"""The committed notebooks are clean, and they run."""

import ast
import json
import re

import nbformat
import pytest

from companion.course import data, exercises, falcon
from companion.course.paths import lessons

each_lesson = pytest.mark.parametrize("path", lessons(), ids=lambda path: path.name[:2])


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@each_lesson
def test_the_shape_of_a_lesson(path):
    setup, parameters, *rest = code_cells(path)
    assert setup.source == code_cells(lessons()[0])[0].source and not setup.outputs
    assert parameters.metadata.tags == ["parameters"]
    names = [node.targets[0].id for node in ast.parse(parameters.source).body]
    body = "\n".join(cell.source for cell in rest)
    assert [name for name in names if not re.search(rf"\b{name}\b", body)] == []
    assert "assert " in body and "figures." in body
    for link in re.findall(r"\]\((\w+\.ipynb)\)", path.read_text()):
        assert (path.parent / link).is_file()


@each_lesson
def test_committed_outputs_are_whole_and_clean(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert set(nbformat.read(path, 4).metadata) == {"kernelspec", "language_info"}
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        if output.get("data", {}).pop("image/png", None):
            assert output.metadata["image/png"]["alt"]
        debris = r"Warning|it/s|<progress|step \d+ of|site-packages|/(tmp|home|root|Users)/"
        assert not re.search(debris, json.dumps(output))


@pytest.fixture
def run(cli, tmp_path, record_property):
    def run(name, **values):
        options = [word for item in values.items() for word in ("-p", *item)]
        result = cli("run", name, "--solutions", "--out", tmp_path / "out", *options)
        assert result.returncode == 0, result.stdout + result.stderr
        record_property("cost", result.stdout.splitlines()[1])
        (summary,) = json.loads((tmp_path / "out" / "summary.json").read_text())["lessons"]
        assert summary["results"]
        (executed,) = (tmp_path / "out").glob("*.ipynb")
        return json.dumps([cell.outputs for cell in code_cells(executed)])

    return run


@pytest.mark.slow
@each_lesson
def test_the_lesson_runs_with_its_solutions(path, run):
    outputs = run(path.name[:2])
    assert "image/png" in outputs and "not attempted" not in outputs
    assert outputs.count(": Correct.") == len(exercises.solutions(nbformat.read(path, 4)))


@pytest.mark.slow
def test_lesson_04_takes_a_saved_falcon_and_a_learner_s_file(run, tmp_path, monkeypatch):
    folder = falcon.pretrained()
    rows = [
        {
            "question": r["question"],
            "context": {"contexts": [r["passage"]]},
            "final_decision": "Nay",
        }
        for r in data.questions("boolq", 60)
    ]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))
    outputs = run("04", model_id=folder, data=tmp_path / "mine.jsonl", held_out=20)
    assert "{'nay': 40}" in outputs
    assert not (tmp_path / "cache").exists()  # nothing was pretrained or downloaded
