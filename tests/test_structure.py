"""Rules of the source's layout that import-linter cannot hold."""

import ast
import graphlib
import re

from tests.support import ROOT

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in sorted(ROOT.glob("*_tf/**/*.py"))
}
MAY_NAME_SYSTEMS = (
    "softlearning_tf",
    "dreamer_tf.agents.dreamer",
    "dreamer_tf.agents.ppo",
    "dreamer_tf.registry",
    "dreamer_tf.runs.migrations",
)
# `dreamer` is also the command's and the package's name, and `max` a reduction.
SYSTEM = re.compile(
    r"(?i:softlearning|ml-?agents|dreamer_?v[13]|(?<![a-z])(unity|sac|sql|xqc|ppo|poca)(?![a-z]))"
    r"|\bMAX\b|(?<![\w-])[vV][13]\b|agents\.dreamer"
)


def systems_named(tree):
    """Those in strings and docstrings, with their lines."""
    texts = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return [(text.lineno, found[0]) for text in texts if (found := SYSTEM.search(text.value))]


def imported(tree, modules):
    """Which of `modules` it imports, also within functions and for annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from [each for each in (name, node.module) if each in modules][:1]


def circle_in(trees):
    graph = {name: sorted(imported(tree, trees)) for name, tree in trees.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_shared_code_names_no_system():
    shared = {name: tree for name, tree in TREES.items() if not name.startswith(MAY_NAME_SYSTEMS)}
    assert "dreamer_tf.engine.driver" in shared
    found = [f"{name}:{line} {x}" for name in shared for line, x in systems_named(shared[name])]
    assert not found, "\n".join(found)


def test_there_is_no_import_circle():
    assert circle_in(TREES) is None


def test_both_rules_can_be_broken():
    hidden = {"a.x": "def f():\n from a import y", "a.y": "from a.x import f", "a": ""}
    assert circle_in({name: ast.parse(code) for name, code in hidden.items()})
    code = 'f"{a} softlearning_tf.cli", "mlagents_ppo", "v3", "a transaction", "max"'
    assert len(systems_named(ast.parse(code))) == 3
