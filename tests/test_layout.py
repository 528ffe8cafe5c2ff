"""Imports go one way, and only `companion/hf` knows other libraries' private names."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "companion"
# A module may import from its own part and from those further down.
LAYERS = """
    __main__ cli course comparison checks.api checks.script checks.peers checks.registry
    checks.rules checks.fixes checks.context checks.logs checks.report checks preparation
    embeddings evaluation helpers rehearsal hf tokenizer corpus arrays strips heap folders errors
""".split()  # noqa: SIM905
# Python documents these, in spite of their underscores.
DOCUMENTED = {"_exit", "_getframe", "_current_frames", "_fields", "_replace", "_repr_html_"}


def modules():
    for file in sorted(PACKAGE.rglob("*.py")):
        if file != PACKAGE / "__init__.py":
            name = ".".join(file.relative_to(PACKAGE).with_suffix("").parts)
            yield name, list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))


def depth(name):
    return LAYERS.index(max((p for p in LAYERS if f"{name}.".startswith(f"{p}.")), key=len))


def test_imports_go_one_way():
    upwards = [
        f"{name} imports {node.module}.{alias.name}"
        for name, nodes in modules()
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("companion.")
        for alias in node.names
        if depth(f"{node.module.removeprefix('companion.')}.{alias.name}") < depth(name)
    ]
    assert upwards == []


def test_private_attributes_are_used_only_in_hf():
    used = [
        f"{name}: {node.attr}"
        for name, nodes in modules()
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if not name.startswith("hf.") and node.attr not in DOCUMENTED
        if getattr(node.value, "id", None) not in ("self", "cls")
    ]
    assert used == []
