"""A script that changes the files under a folder in many ways, and notes what it sees after each.

Its arguments are the folder and a JSON file. Run alone, it writes its notes there. If the file
exists, it checks that it sees the same. It needs only the standard library of Python 3.8.
"""

import contextlib
import glob
import importlib
import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

OPERATIONS = """
Path(at("best.pt")).write_text("new")
print("more", file=open(at("log.txt"), "a"), flush=True)
open(at("edited.txt"), "r+b", buffering=0).write(b"E")
open(at("kept.txt"), "x")
open(at("nowhere/file"), "w")
open(at("kept.txt/file"), "w")
open(at("runs"), "w")
open(at("opened.txt"), "w", opener=os.open).close()
os.write(os.open(os.fsencode(at("bytes.txt")), os.O_WRONLY), b"B")
os.truncate(at("cut.txt"), 2)
os.chmod(at("mode.txt"), 0o700)
os.utime(at("time.txt"), (5, 5)) or os.path.getmtime(at("time.txt"))
os.remove(at("removed.txt"))
os.remove(at("removed.txt"))
os.access(at("removed.txt"), os.F_OK), os.access(at("nowhere/file"), os.F_OK)
open(at("removed.txt"), "a").close()
os.unlink("by_descriptor.txt", dir_fd=os.open(at(""), os.O_RDONLY))
os.mkdir(at("runs"))
os.rmdir(at("runs"))
os.rmdir(at("kept.txt"))
os.makedirs(at("runs/2/videos"), exist_ok=True)
shutil.copy2(at("kept.txt"), at("runs/2"))
sorted(glob.glob(at("runs/*/*")))
sorted(map(str, Path(at("runs")).rglob("*.txt")))
os.rename(at("runs"), at("old runs"))
os.mkdir(at("runs"))
os.rename(at("runs"), at("old runs"))
shutil.copytree(at("old runs"), at("runs"), dirs_exist_ok=True)
shutil.rmtree(at("logs"))
os.makedirs(at("logs/deep"))
os.replace(at("best.pt"), at("replaced.txt"))
os.replace(tempfile.NamedTemporaryFile(dir=at(""), delete=False).name, at("atomic.txt"))
shutil.move(tempfile.mkstemp()[1], at("moved.txt"))
tempfile.TemporaryFile(dir=at("logs")).close()
os.symlink("linked.txt", at("latest"))
Path(at("latest")).write_text("through a link")
os.path.realpath(at("latest"))
os.symlink(os.path.abspath(at("far.txt")), "shortcut")
Path("shortcut").write_text("through a link in the copy")
os.remove("shortcut")
os.link(at("hard.txt"), at("twin.txt"))
Path(at("twin.txt")).write_text("through a hard link")
query(at("results.db"), "insert into scores values (2)")
query("file:" + at("results.db") + "?mode=ro", "select * from scores", uri=True)
Path(at("written.py")).write_text("ANSWER = 42")
sys.path.append(os.path.abspath(at(""))) or importlib.import_module("written").ANSWER
subprocess.check_output([sys.executable, "-c", "print(open(%r).read())" % at("log.txt")]).decode()
pickle.loads(pickle.dumps(open)) is open
os.chdir(at("logs/deep"))
Path("here.txt").write_text(Path("../../kept.txt").read_text())
""".strip().splitlines()

FILES = """
best.pt log.txt edited.txt kept.txt opened.txt bytes.txt cut.txt mode.txt time.txt removed.txt
by_descriptor.txt runs/1/model.txt logs/deep/events.txt replaced.txt atomic.txt moved.txt
linked.txt far.txt hard.txt
""".split()  # noqa: SIM905


def make_files(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")
    query(folder / "results.db", "create table scores as select 1 as score")


def query(database, statement, **options):
    with contextlib.closing(sqlite3.connect(database, **options)) as connection, connection:
        return connection.execute(statement).fetchall()


def tree(folder):
    """Return the name, the mode and the content of everything in a folder."""
    entries = []
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            content = path.read_bytes().hex()[:200] if path.is_file() else None
            entries.append([str(path.relative_to(folder)), path.lstat().st_mode, content])
    return sorted(entries)


def at(name):
    return f"{sys.argv[1]}/{name}"


def main():
    modules = [glob, importlib, pickle, shutil, subprocess, tempfile]
    names = {module.__name__: module for module in modules}
    names.update(globals())
    folder = Path(sys.argv[1]).resolve()
    notes = []
    for operation in OPERATIONS:
        try:
            result = repr(eval(operation, names))
        except OSError as error:
            result = f"{type(error).__name__}: {error}"
        result = result.replace(str(folder), "FOLDER").replace(sys.argv[1], "FOLDER")
        notes.append([operation, result, tree(folder)])
    expected = Path(sys.argv[2])
    if not expected.exists():
        expected.write_text(json.dumps(notes))
    for seen, wanted in zip(notes, json.loads(expected.read_text())):  # noqa: B905
        assert seen == wanted, (seen[:2], wanted[1], [x for x in seen[2] if x not in wanted[2]])
    print("It saw the same.")


if __name__ == "__main__":
    main()
