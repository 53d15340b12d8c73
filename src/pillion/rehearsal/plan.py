"""What the command asks of one start of the script, and the files through which the script answers."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pillion.errors import UsageError
from pillion.run.options import REHEARSAL


@dataclass(frozen=True)
class Plan:
    job: Literal["drill", "replay"] | None
    """None once a run has taken the job on: any further run is only kept out of its real folder."""
    runs: str
    """The folder that the script's runs go into."""
    reports: str
    """The folder for this start's reports, one file for each rank."""
    options: dict[str, Any]
    """For the job's probe."""

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return cls(**json.loads(os.environ[REHEARSAL]))
        except (ValueError, TypeError):
            raise UsageError(
                f"{REHEARSAL} is set, and not by this pillion's `drill` or `replay`. Unset it, or use the `pillion` "
                "command of the environment that the script runs in."
            ) from None

    def environment(self) -> dict[str, str]:
        return {REHEARSAL: json.dumps(dataclasses.asdict(self))}

    def run(self, number: int) -> Path:
        """The folder of the script's first, second, ... run."""
        return Path(self.runs, f"run-{number}")

    def report(self, rank: int) -> Path:
        return Path(self.reports, f"rank-{rank}.jsonl")

    def halted(self, rank: int, ranks: int) -> Path:
        """Appears when that rank waits to be killed."""
        return Path(self.reports, f"rank-{rank}-of-{ranks}.halted")

    def all_halted(self) -> bool:
        found = list(Path(self.reports).glob("*.halted"))
        return bool(found) and self.halted(len(found) - 1, len(found)) in found
