"""docs/api.md has every public name, with the signature that it has today."""

import dataclasses
import re
from typing import Protocol

from tests.released.interface import HOOKS, ROOT, parameters, public_interface, public_names, resolve

PAGE = ROOT / "docs/api.md"


def entries():
    """Each entry's full name, and its parameters if it shows any. One that starts with a dot is a member."""
    found, module, owner = {}, None, None
    unwrapped = re.sub(r"\n +(?=[^ -])", " ", PAGE.read_text(encoding="utf-8"))
    for line in unwrapped.splitlines():
        if heading := re.match(r"#+ `([\w.]+)`", line):
            module = heading[1]
        elif entry := re.match(r" *- ((?:`[^`]+`(?:, )?)+): \S", line):
            for name, written in re.findall(r"`([\w.]+)(\([^`]*\))?`", entry[1]):
                if not name.startswith("."):
                    owner = f"{module}.{name}"
                found[owner + name if name.startswith(".") else owner] = written
    return found


def test_the_page_has_every_public_name():
    listed = [resolve(name) for name in entries()]
    assert [name for name in public_names() if resolve(name) not in listed] == []


def test_the_page_has_the_hooks_and_every_method_that_is_shown():
    shown = [*ROOT.glob("recipes/*.py"), ROOT / "README.md", *set(ROOT.glob("docs/*.md")) - {PAGE}]
    called = set(re.findall(r"\.(\w+)\(", "".join(path.read_text(encoding="utf-8") for path in shown)))
    wanted = called.union(*HOOKS.values())
    members = public_interface().keys() - set(public_names())
    assert sorted(name for name in members - entries().keys() if name.rpartition(".")[2] in wanted) == []


def test_the_signatures_are_true():
    wrong = {}
    for name, written in entries().items():
        value = resolve(name)
        found = None if Protocol in getattr(value, "__bases__", ()) else parameters(value)
        signature = "" if found is None else f"({', '.join(found)})".replace("'", '"')
        stands_for_fields = written == "(...)" and dataclasses.is_dataclass(value)
        if written != signature and not stands_for_fields:
            wrong[name] = signature
    assert wrong == {}
