"""Writes TensorBoard's event files."""

import contextlib
import json
import os
import re
import struct
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import field_validator

from pillion.events import Event, Media, Metrics, Status
from pillion.frameworks import binning
from pillion.history import media
from pillion.history.reader import History
from pillion.plugins.base import plugin
from pillion.plugins.sinks.backlog import Sent, parse_sent
from pillion.plugins.sinks.tracker import Connection, Listener, Timeout, Tracker
from pillion.store import files

_PREFIX = "events.out.tfevents."
_SHOWN = ("image/png", "image/jpeg", "image/gif")


@plugin("tensorboard")
class TensorBoard(Tracker):
    """One TensorBoard run across resumes, with one value at each step.

    Give each run its own `logdir` if you set one.

    - Scalars are stored as 32-bit floats. TensorBoard shows 1,000 of each tag unless started with
      `--samples_per_plugin`.
    - Histograms, text, and PNG, JPEG and GIF pictures and clips are shown. For other files it shows their path in the
      run.
    - Text that could be taken for Markdown or HTML is shown as a code block.
    - A TensorBoard that is running during a resume keeps the abandoned points of a tag that is never logged again. They
      are gone from the files, and from the page once it is restarted.
    """

    package = "tensorboard"

    logdir: Path | None = None
    """By default `tensorboard` in the run's folder, so that `tensorboard --logdir runs` shows all runs."""
    timeout: Timeout = 60
    """Seconds for which the end of the run waits for the tracker."""

    @field_validator("logdir")
    @classmethod
    def _is_no_url(cls, given: Path | None) -> Path | None:
        files.local(given or ".")
        return given

    def connect(self, run: History, listener: Listener) -> Connection:
        return _EventFiles(self.logdir.expanduser() if self.logdir else run.path / "tensorboard", run)


class _EventFiles(Connection):
    can_forget = True

    def __init__(self, folder: Path, run: History) -> None:
        from tensorboard.compat.proto import event_pb2

        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._run, self._proto, self.where = folder, run, event_pb2, str(folder)
        self._suffix = ".pillion-" + re.sub(r"\W", "_", run.id)
        self._record = folder / f"{self._suffix}.json"
        self._file: Any = None
        record = files.read_json(self._record) if self._own_files() else None
        self.sent = parse_sent(record.get("sent")) if record else {}

    def forget(self, step: int) -> None:
        """A TensorBoard that is running is told so by a START event, or by the next point of each tag.

        Its fast loader ignores START and would keep the points of a tag that is not logged again, so they are cut
        from the files too.
        """
        from tensorboard.summary.writer.record_writer import RecordWriter

        for path in reversed(self._own_files()):
            end, has_earlier = 0, False
            for offset, event in self._records(path):
                if event.HasField("summary") and event.step >= step:
                    break
                end, has_earlier = offset, has_earlier or event.HasField("summary")
            if end < path.stat().st_size:
                os.truncate(path, end)
            if has_earlier:
                break
        # Files are read in the order of their names, whatever the clocks of different hosts say.
        stamps = [int(match[1]) for name in os.listdir(self._folder) if (match := re.match(rf"{_PREFIX}(\d+)", name))]
        stamp = max(int(time.time()), max(stamps, default=0) + 1)
        self._file = (self._folder / f"{_PREFIX}{stamp:010d}{self._suffix}").open("xb")
        self._writer = RecordWriter(self._file)
        self._write(self._proto.Event(wall_time=time.time(), file_version="brain.Event:2"))
        # In the first file too: the reader takes the first START that it sees for no restart.
        start = self._proto.SessionLog(status=self._proto.SessionLog.START)
        self._write(self._proto.Event(wall_time=time.time(), step=step, session_log=start))

    def send(self, events: Sequence[Event], sent: Sent) -> None:
        for event in events:
            record = self._proto.Event(wall_time=event.time, step=event.step)
            if isinstance(event, Metrics):
                for name, value in event.values.items():
                    record.summary.value.add(tag=name, simple_value=value)
            elif isinstance(event, Media):
                self._add_media(record.summary.value.add(tag=event.name), event)
            self._write(record)
        self._file.flush()
        files.sync(self._file.fileno())
        files.write_json(self._record, {"sent": json.dumps(sent)})

    def close(self, status: Status) -> None:
        if self._file:
            self._file.close()

    def _add_media(self, value: Any, event: Media) -> None:
        data, path = event.data, media.file_of(self._run.path, event)
        if event.kind == "histogram":
            edges = binning.edges(data)
            middles, counts = edges[:-1] / 2 + edges[1:] / 2, np.array(data["counts"], float)
            value.histo.min, value.histo.max, value.histo.num = data["min"], data["max"], counts.sum()
            with np.errstate(all="ignore"):
                value.histo.sum, value.histo.sum_squares = counts @ middles, counts @ middles**2
            value.histo.bucket_limit.extend(edges[1:])
            value.histo.bucket.extend(counts)
        elif path and data.get("mime") in _SHOWN:
            value.image.encoded_image_string = path.read_bytes()
        else:  # text, and the place of what TensorBoard cannot show
            text = str(data.get("text", data.get("path")))
            if not re.fullmatch(r"[^\W\d_](?:[^\W_]|[ ,.?'/-])*", text):
                text = textwrap.indent(text, "    ")  # or it would be taken for Markdown and HTML
            value.metadata.plugin_data.plugin_name = "text"
            value.tensor.dtype = "DT_STRING"
            value.tensor.string_val.append(text.encode())

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())

    def _own_files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{_PREFIX}*{self._suffix}"))

    def _records(self, path: Path) -> Iterator[tuple[int, Any]]:
        """Each whole event, with the offset at which it ends."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

        size = path.stat().st_size
        with path.open("rb") as file, contextlib.suppress(DecodeError):
            while len(header := file.read(12)) == 12:
                (length,) = struct.unpack("<Q", header[:8])
                if not 0 < length <= size - file.tell() - 4:
                    return
                event = self._proto.Event.FromString(file.read(length))
                yield file.seek(4, os.SEEK_CUR), event
