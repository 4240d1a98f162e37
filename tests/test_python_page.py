"""The examples of docs/python.md run, and the imports that it lists exist."""

import importlib
import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")


def test_examples_detect_their_planted_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), namespace)
    run, table = namespace["run"], namespace["table"]
    assert run.metrics["auroc_within_sites"] > 0.9
    assert run.predictions["site"].value_counts().tolist() == [40] * 3
    assert table["model"].tolist() == ["linear", "ridge", "no-combat"]
    assert namespace["predictions"].table()["above_threshold"].tolist() == [False, True] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "scores.html"]


def test_documented_imports_exist():
    rows = re.findall(r"(?m)^\| (`.*?`) \| `(lgmf_[\w.]+)` \|", PAGE)
    assert len(rows) >= 8
    for documented_names, module in rows:
        assert set(re.findall(r"\w+", documented_names)) <= set(
            dir(importlib.import_module(module))
        )
