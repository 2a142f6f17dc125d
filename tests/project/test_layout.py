"""Folders stay small enough to take in at a glance."""

from collections import Counter

from tests.support.server import ROOT

MOST_FILES = 16


def test_no_folder_has_more_than_16_python_files():
    files = [*ROOT.glob("python_models/trireme/**/*.py"), *ROOT.glob("scripts/**/*.py")]
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {"python_models/trireme", "scripts"} <= counts.keys()
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}, "split it by job"
