"""Installs the project into a new virtual environment, without the network and without changing the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip")


def run(*command, cwd):
    """The output of a command that must succeed, and that cannot see the checkout."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def distribution(way, folder):
    """What a user gives to `pip install`: a "wheel", an "sdist" or a "git" URL."""
    source = folder / "source"
    litter = shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__", "*.egg-info", "build", "dist")
    # The output of recipes is in runs/, which is also the name of a folder in the package.
    shutil.copytree(ROOT, source, ignore=lambda at, names: {*litter(at, names), *["runs"] * (Path(at) == ROOT)})
    if way == "git":
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for step in ("init", "add .", "commit --message=Everything"):
            run(*git, *step.split(), cwd=source)
        return f"git+{source.as_uri()}"
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{way}('../dist')", cwd=source)
    shutil.rmtree(source)
    (built,) = (folder / "dist").iterdir()
    return str(built)


def install(what, folder, extras=()):
    """The environment's folder of commands. It sees only the libraries that the installed metadata asks for."""
    venv.create(folder, symlinks=True)
    commands, libraries = (Path(sysconfig.get_path(kind, "venv", {"base": folder})) for kind in ("scripts", "purelib"))
    _link(metadata.distribution("setuptools"), libraries)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run(*PIP, "--python", commands / "python", "install", *offline, what, cwd=folder)
    (ours,) = metadata.distributions(name="hf_pretrain", path=[str(libraries)])
    for library in _needed_by(ours, extras, seen=set()):
        _link(library, libraries)
    return commands


def _needed_by(library, extras, seen):
    for needed in map(Requirement, library.requires or []):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (canonicalize_name(needed.name), *needed.extras)) not in seen:
            seen.add(key)
            yield (found := metadata.distribution(needed.name))
            yield from _needed_by(found, needed.extras, seen)


def _link(library, folder):
    """A link to the copy that the tests run on stands in for a download."""
    for name in {line.partition(",")[0].partition("/")[0] for line in library.read_text("RECORD").splitlines()}:
        if name not in ("..", "__pycache__") and not (folder / name).is_symlink():
            (folder / name).symlink_to(library.locate_file(name))
