"""Check a learner's answer to an exercise, and put the solutions into a notebook.

An exercise is a code cell tagged `exercise`, which defines a function and passes it to `check`.
The next cell folds away a hint and the solution. The marker of the same name is in `marking/`.
"""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from companion.errors import CompanionError

_AREAS = "tokenizers", "batches", "models"


class Mistake(Exception):
    """A guess at what the learner got wrong."""


def check(answer: Callable[..., Any], *, must_pass: bool = False) -> None:
    """Print how the answer did. A wrong one raises only if it `must_pass`, so Run All goes on."""
    verdict = mark(answer)
    if must_pass and verdict != "Correct.":
        raise AssertionError(f"{answer.__name__}: {verdict}")
    print(f"{answer.__name__}: {verdict}")


def mark(answer: Callable[..., Any]) -> str:
    name = getattr(answer, "__name__", "")
    modules = (import_module(f"companion.course.marking.{area}") for area in _AREAS)
    found = ((module.__name__, getattr(module, name, None)) for module in modules)
    marker = next((f for home, f in found if getattr(f, "__module__", None) == home), None)
    if marker is None:
        raise CompanionError(f"No exercise is called {name!r}. Keep the name that the stub had.")

    def attempt(*arguments: Any) -> Any:
        if (result := answer(*arguments)) is None:
            raise Mistake("It returns None. Is a `return` missing?")
        return result

    try:
        marker(attempt)
    except NotImplementedError:
        return "not attempted."
    except Mistake as guess:
        return f"Not yet. {guess}"
    except Exception as error:
        return f"Not yet. Running it gave {type(error).__name__}: {error}"
    return "Correct."


def compare(result: Any, right: Any, usual: dict[str, Any], given: str) -> None:
    """Raise unless `result` is `right`. `usual` maps each guess to the result it would explain."""
    if _same(result, right):
        return
    for guess, wrong in usual.items():
        if _same(result, wrong):
            raise Mistake(guess)
    raise Mistake(f"For {given}, it should give {_plain(right)!r}, not {_plain(result)!r}.")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _same(result: Any, other: Any) -> bool:
    result, other = _plain(result), _plain(other)
    if isinstance(other, float):
        return isinstance(result, int | float) and abs(result - other) < 1e-3 * abs(other)
    if isinstance(other, set | tuple) and isinstance(result, list | tuple | set | str):
        return type(other)(result) == other
    return bool(result == other)


def solutions(notebook: Any) -> list[tuple[Any, str]]:
    """Each exercise's cell, with the code of its folded solution."""
    found = []
    for cell, folded in zip(notebook.cells, [*notebook.cells[1:], None], strict=True):
        if "exercise" in cell.metadata.get("tags", []):
            text = folded.source.partition("<summary>Solution")[2] if folded else ""
            if not (code := re.search(r"```python\n(.*?)```", text, re.DOTALL)):
                raise CompanionError(f"No solution follows the exercise {cell.source[:40]!r}.")
            found.append((cell, code[1]))
    return found


def solve(notebook: Any) -> None:
    for cell, code in solutions(notebook):
        call = cell.source.strip().splitlines()[-1].removesuffix(")")
        cell.source = f"from companion.course import exercises\n{code}\n\n{call}, must_pass=True)"
