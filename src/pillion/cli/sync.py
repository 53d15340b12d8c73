"""`pillion sync`: send runs to a tracker afterwards."""

import enum
import json
from typing import Annotated, Any

import typer

from pillion import console
from pillion.errors import UsageError
from pillion.history.reader import History


class Destination(enum.StrEnum):
    tensorboard = enum.auto()
    wandb = enum.auto()
    mlflow = enum.auto()


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    to: Annotated[Destination, typer.Option(help="The tracker.", case_sensitive=False)],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="OPTION=VALUE", help="An option of the tracker's plugin, such as project=vision."
        ),
    ] = None,
) -> None:
    """Send runs to TensorBoard, W&B or MLflow. Only what the tracker lacks is sent."""
    from pillion.plugins.sinks import sender

    histories = [History(path) for path in runs]
    tracker, listener = sender.build(to.value, dict(map(_option, settings or ()))), _Complaints()
    for path, run in zip(runs, histories, strict=True):
        count, where = sender.sync(tracker, run, listener)
        outcome = f"sent {console.plural(count, 'event')} to" if count else "nothing new for"
        print(console.printable(f"{path}: {outcome} {where}"))
    if listener.any:
        raise typer.Exit(1)


def _option(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        raise UsageError(f"--set takes OPTION=VALUE, such as project=vision, not {setting!r}.")
    if name.strip() != "tags":
        return name.strip(), text
    try:
        return "tags", json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(
            f"""--set tags= takes JSON, such as '["a", "b"]' or '{{"key": "value"}}', not {text!r}."""
        ) from None


class _Complaints:
    any = False

    def problem(self, message: str) -> None:
        self.any = True
        console.say(message)

    def pause(self) -> None:
        """There is no training to pause."""
