"""Runs every script, prints one table, and rewrites the table and the plot of docs/performance.md."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import measuring
import publishing

SCRIPTS = {each.stem.removeprefix("bench_"): each for each in sorted(Path(__file__).parent.glob("bench_*.py"))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SCRIPTS, help="run these, and keep the others' last results")
    parser.add_argument("--quick", action="store_true", help="small sizes; leaves the docs alone")
    options = parser.parse_args()
    if options.only is None:
        measuring.RESULTS.unlink(missing_ok=True)
    failed = []
    for name in SCRIPTS if options.only is None else options.only:
        began = time.monotonic()
        if subprocess.run([sys.executable, SCRIPTS[name], *["--quick"] * options.quick]).returncode:
            failed.append(SCRIPTS[name].name)
        print(f"-- {SCRIPTS[name].name} took {time.monotonic() - began:.0f} s\n", flush=True)
    rows = publishing.in_order(measuring.recorded())
    publishing.print_table(rows)
    if failed:
        sys.exit(f"{', '.join(failed)} failed, so the docs stay as they are. Run it again with --only.")
    if not options.quick:
        publishing.publish(rows)


if __name__ == "__main__":
    main()
