"""Programs keep working: `public_surface.txt` may gain lines and optional parameters, and loses none."""

import difflib
import re
from pathlib import Path

import pillion
from pillion.plugins.defaults import DEFAULTS
from tools import surface

LISTING = Path(__file__).with_name("public_surface.txt")


def test_names_signatures_options_and_flags_are_as_listed():
    changes = difflib.unified_diff(LISTING.read_text().splitlines(), surface.listing().splitlines(), n=1, lineterm="")
    shown = "\n".join(changes)
    assert not shown, f"If no program can break by this, run `make surface`:\n{shown}"


def test_the_default_plugins_are_as_promised():
    promised = {"checkpoint", "finite_check", "forgotten_state", "progress", "system_stats", "throughput"}
    assert {each.name for each in DEFAULTS} == promised


def test_no_environment_variable_comes_or_goes_unnoticed():
    public = {"PILLION_ALLOW_CHANGE", "PILLION_GRACE", "PILLION_PREFER_SCRIPT", "PILLION_RESUME"}
    between_pillions_processes = {"PILLION_JOB", "PILLION_REHEARSAL"}
    source = "".join(file.read_text() for file in Path(pillion.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bPILLION_[A-Z_]+", source)) == public | between_pillions_processes
