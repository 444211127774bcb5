import importlib
import sys

from funcpar.core.imports import when_imported


def test_it_acts_once_a_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("late_library", lambda module: seen.append(module.ANSWER))
    assert not seen and "late_library" not in sys.modules
    importlib.import_module("late_library")
    assert seen == [42]
    when_imported("late_library", lambda module: seen.append(module.ANSWER + 1))
    assert seen == [42, 43]
    del sys.modules["late_library"]
