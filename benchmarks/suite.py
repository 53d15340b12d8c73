"""Runs every script, prints one table, and rewrites the figures in the docs. A script that fails loses nothing."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import measuring
import publishing

ROOT = Path(__file__).parents[1]


def run(script, *, quick):
    """Returns the rows that it recorded, and whether it got to its end."""
    with measuring.scratch() as folder:
        (path := folder / "rows").touch()
        environment, began = os.environ | {measuring.ROWS: str(path)}, time.monotonic()
        status = subprocess.run([sys.executable, script, *["--quick"] * quick], env=environment).returncode
        print(f"-- {script.name} took {time.monotonic() - began:.0f} s\n", flush=True)
        return [json.loads(line) for line in path.read_text().splitlines()], status == 0


def main(arguments=None, root=ROOT):
    found = {each.stem.removeprefix("bench_"): each for each in root.glob("benchmarks/bench_*.py")}
    found.pop("gpu", None)  # `make gpu` runs it, on another machine than these figures are from
    scripts, kept = publishing.in_order(found), root / "benchmarks/results.json"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=scripts, help="run these, and keep the others' rows")
    parser.add_argument("--quick", action="store_true", help="small sizes; changes no file")
    options = parser.parse_args(arguments)
    results = json.loads(kept.read_text()) if kept.exists() and not options.quick else {}
    results, failed = {name: rows for name, rows in results.items() if name in scripts}, []
    for name in scripts if options.only is None else options.only:
        rows, finished = run(scripts[name], quick=options.quick)
        rows = [row | {"machine": publishing.machine()} for row in rows]
        if not finished:
            failed.append(name)
            rows = list({row["work"]: row for row in results.get(name, []) + rows}.values())
        results = publishing.in_order(results | {name: rows})
        if not options.quick:
            kept.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    publishing.print_table(results)
    if not options.quick:
        publishing.publish(results, root)
    if failed:
        sys.exit(f"Some rows keep their earlier figures, since a script failed. Run: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
