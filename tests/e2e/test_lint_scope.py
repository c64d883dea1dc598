"""Which files `scripts/lint --changed` gives to clang-tidy."""

import runpy

import pytest
from conftest import ROOT, tool

choose = runpy.run_path(ROOT / "scripts/lint_scope.py")["choose"]

FILES = {
    "src/base/inner.h": "",
    "src/base/text.h": '#include "base/inner.h"',
    "src/base/text.cpp": '#include "base/text.h"',
    "src/cli/a.cpp": '#include "base/text.h"',
    "src/cli/b.cpp": '#include "base/text.h"',
    "src/cli/alone.cpp": "",
    "tests/text_test.cpp": '#include "base/text.h"',
    ".clang-tidy": "",
}
ALL = {"text", "a", "b", "alone", "text_test"}


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return tool("git")("-C", folder, *identity, *arguments).stdout.strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "Change")
    return git(folder, "rev-parse", "HEAD")


def linted(folder):
    return {path.stem for path in choose(folder, folder / "record", set(folder.rglob("*.cpp")))}


@pytest.fixture
def clone(tmp_path):
    git(tmp_path, "init", "clone")
    folder = tmp_path / "clone"
    commit(folder, {"record": commit(folder, FILES)})
    return folder


def test_every_change_since_the_record_counts(clone):
    assert linted(clone) == set()
    commit(clone, {"tests/text_test.cpp": "// committed"})
    git(clone, "rm", "src/cli/b.cpp")
    commit(clone, {"README": ""})
    (clone / "src/cli/a.cpp").write_text("// edited")
    (clone / "src/cli/new one.cpp").touch()
    assert linted(clone) == {"text_test", "a", "new one"}


def test_a_header_is_read_through_a_few_files(clone):
    commit(clone, {"src/base/inner.h": "// changed"})
    assert len(linted(clone)) == 2 and "alone" not in linted(clone)
    commit(clone, {"src/base/inner.h": "", "src/base/text.h": "// changed"})
    commit(clone, {"tests/text_test.cpp": '#include "base/text.h" // changed'})
    assert linted(clone) == {"text", "text_test"}


def test_new_checks_cover_everything(clone):
    commit(clone, {".clang-tidy": "Checks: misc-*"})
    assert linted(clone) == ALL


def test_after_a_rebase_the_records_own_history_serves(clone):
    commit(clone, {"src/cli/a.cpp": "// linted"})
    commit(clone, {"record": "1" * 40, "src/cli/b.cpp": "// squashed in"})
    commit(clone, {"src/cli/alone.cpp": "// later"})
    assert linted(clone) == {"b", "alone"}


def test_a_shallow_clone_is_linted_whole(clone, tmp_path):
    git(tmp_path, "clone", "--depth=1", clone.as_uri(), "shallow")
    assert linted(tmp_path / "shallow") == ALL
