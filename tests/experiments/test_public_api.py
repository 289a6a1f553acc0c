"""The tasks in experiments/ are the test of the public API: a user could have written them."""

import ast
import importlib
import re
from pathlib import Path

import pytest

API = (Path(__file__).parents[2] / "docs/api.md").read_text()


def is_public(module, name):
    return f"## `{module}`" in API and name in importlib.import_module(module).__all__


@pytest.mark.parametrize("name", ["transcriber", "captioner", "answerer", "jsb_chorales"])
def test_a_task_is_short_and_uses_only_public_names(name):
    source = Path(importlib.import_module(f"seqjax.experiments.{name}").__file__).read_text(encoding="utf-8")
    nodes, modules, used = list(ast.walk(ast.parse(source))), {"seqjax": "seqjax"}, []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("seqjax"):
            for each in node.names:
                if f"## `{node.module}.{each.name}`" in API:
                    modules[each.name] = f"{node.module}.{each.name}"
                else:
                    used.append((node.module, each.name))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used += [(modules[x.value.id], x.attr) for x in attributes if getattr(x.value, "id", None) in modules]
    assert used and [each for each in used if not is_public(*each)] == []
    assert {x.attr for x in attributes if x.attr.startswith("_")} <= set(re.findall(r"def (\w+)", source))
    assert "import seqjax." not in source and len(source.splitlines()) <= 350
