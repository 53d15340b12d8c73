"""Runs the command line: in this process where that will do, and as a process of its own where it matters."""

import contextlib
import io
import json
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

from pillion.cli import app

PILLION = [sys.executable, "-m", "pillion"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out, parse_constant=lambda constant: 1 / 0)

    def rows(self):
        return [line.split() for line in self.out.splitlines()]


def call(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["pillion", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(action="default"),
    ):
        try:
            app.main()
        except SystemExit as ending:
            return Result(ending.code or 0, out.getvalue(), err.getvalue())
