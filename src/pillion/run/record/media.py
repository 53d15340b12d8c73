"""What `run.log` takes besides numbers. Each is copied when it is made or logged, so the script may change its own."""

import io
import math
import mimetypes
import os
import re
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from pillion.errors import UsageError
from pillion.frameworks import binning, registry
from pillion.store import files, limits, streams

FOLDER = "media"

_SIGNATURES = {
    rb"\x89PNG": ("image/png", ".png"),
    rb"\xff\xd8\xff": ("image/jpeg", ".jpg"),
    rb"GIF8": ("image/gif", ".gif"),
    rb"RIFF....WEBP": ("image/webp", ".webp"),
    rb"....ftyp": ("video/mp4", ".mp4"),
    rb"\x1a\x45\xdf\xa3": ("video/webm", ".webm"),
}
_CHANNELS = (1, 3, 4)


class Loggable(ABC):
    """A logged value that is not a number."""

    kind: ClassVar[str]

    @abstractmethod
    def store(self, run: Path, name: str) -> dict[str, Any]:
        """Write what does not go into the journal to the run's folder, and return what does."""


class Text(Loggable):
    """Text, such as a sample from a language model. A plain string is logged the same way."""

    kind = "text"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise UsageError(f"Text takes a string, not a {type(text).__name__}.")
        if len(text) > limits.TEXT_LENGTH:
            raise UsageError(
                f"A text of {len(text):,} characters is past the limit of {limits.TEXT_LENGTH:,}. Write it to a file, "
                "and log that with pillion.File."
            )
        self.text = str(text)

    def store(self, run: Path, name: str) -> dict[str, Any]:
        return {"text": self.text}


class Histogram(Loggable):
    """The distribution of an array's values. NaN and inf are counted beside the bins."""

    kind = "histogram"

    def __init__(self, values: Any, *, bins: int = binning.BINS) -> None:
        if isinstance(bins, bool) or not isinstance(bins, int) or not 1 <= bins <= binning.MAX_BINS:
            raise UsageError(f"Histogram takes from 1 to {binning.MAX_BINS} bins, not {bins!r}.")
        self._data = binning.histogram(_numbers(values, "Histogram takes an array or a list of numbers"), bins)

    def store(self, run: Path, name: str) -> dict[str, Any]:
        return self._data


class _Stored(Loggable):
    """A `Loggable` that becomes a file in the run's `media/`."""

    def __init__(self, source: Path | bytes, mime: str, suffix: str, caption: str | None) -> None:
        self._source, self._mime, self._suffix = source, mime, suffix
        self.caption = None if caption is None else str(caption)

    def store(self, run: Path, name: str) -> dict[str, Any]:
        """Files are named by their content, so a step that a resume computes again overwrites nothing."""
        source, digest = self._source, xxhash.xxh3_64()
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", source.stem if isinstance(source, Path) else name).strip("-")[:60]
        with io.BytesIO(source) if isinstance(source, bytes) else _open(source, type(self).__name__) as content:
            while block := content.read(1 << 20):
                digest.update(block)
            path = run / FOLDER / f"{stem or self.kind}-{digest.hexdigest()}{self._suffix}"
            with files.explained("write", path):
                if path.is_symlink() or not (path.exists() and streams.matches_its_name(path)):
                    files.make_folder(path.parent)
                    content.seek(0)
                    with files.replacing(path) as temporary, temporary.open("wb") as copy:
                        shutil.copyfileobj(content, copy)
                        copy.flush()
                        files.sync(copy.fileno())
        return {"path": f"{FOLDER}/{path.name}", "mime": self._mime, "caption": self.caption}


class File(_Stored):
    """Any file. The run keeps a copy of it as it is when it is logged."""

    kind = "file"

    def __init__(self, path: str | os.PathLike[str], *, caption: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"File takes the path of a file, not a {type(path).__name__}.")
        source = files.local(path)
        _open(source, "File").close()
        suffix = source.suffix if re.fullmatch(r"\.[A-Za-z0-9]{1,16}", source.suffix) else ""
        mime = mimetypes.guess_type(f"file{suffix}")[0] or "application/octet-stream"
        super().__init__(source, mime, suffix, caption)


class Image(_Stored):
    """A picture: an array, a PIL image, a Matplotlib figure, or the path of a PNG, JPEG, GIF or WebP file.

    An array is HW, HWC or CHW with 1, 3 or 4 channels; a batch of these becomes a grid. Floats from 0 to 1 and
    integers from 0 to 255 are shown as they are, and any other range is stretched to fit.
    """

    kind = "image"

    def __init__(self, image: Any, *, caption: str | None = None) -> None:
        if isinstance(image, str | os.PathLike):
            super().__init__(*_media_file(image, "Image", r"image/.*", "a PNG, JPEG, GIF or WebP"), caption)
            return
        encoded = io.BytesIO()
        if hasattr(image, "savefig"):
            image.savefig(encoded, format="png")
        else:
            pixels = _pixels(image, "Image takes an array, a PIL image, a Matplotlib figure or a path")
            pictures = _channels_last(pixels if _is_batch(pixels) else pixels[None], "Image", "HW, HWC or CHW")
            _picture(_grid(pictures)).save(encoded, "PNG", compress_level=1)
        super().__init__(encoded.getvalue(), "image/png", ".png", caption)


class Video(_Stored):
    """Frames, each as `Image` takes an array, stored as a GIF; or the path of an MP4, WebM or GIF file."""

    kind = "video"

    def __init__(self, video: Any, *, caption: str | None = None, fps: float = 10) -> None:
        if isinstance(fps, bool) or not isinstance(fps, int | float) or not 0.01 <= fps <= 1000:
            raise UsageError(f"Video takes an fps from 0.01 to 1000, not {fps!r}.")
        if isinstance(video, str | os.PathLike):
            super().__init__(*_media_file(video, "Video", r"video/.*|image/gif", "an MP4, WebM or GIF"), caption)
            return
        pixels = _pixels(video, "Video takes an array or a list of frames, or a path")
        first, *rest = map(_picture, _channels_last(pixels, "Video", "THW, THWC or TCHW"))
        encoded = io.BytesIO()
        milliseconds = min(max(1000 / fps, 20), 60_000)  # browsers play a GIF with shorter frames slowly
        first.save(encoded, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
        super().__init__(encoded.getvalue(), "image/gif", ".gif", caption)


def _open(path: Path, taker: str) -> BinaryIO:
    if not os.path.isfile(path):
        state = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{taker} was given {path}, which {state}. Write the file before logging it.")
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"{taker} cannot read {path}: {error.strerror}. Check its permissions.") from error


def _media_file(given: str | os.PathLike[str], taker: str, mimes: str, wanted: str) -> tuple[Path, str, str]:
    """By content and not by name, since a page will show it as what it is said to be."""
    path = files.local(given)
    with _open(path, taker) as file:
        head = file.read(16)
    for signature, (mime, suffix) in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL) and re.fullmatch(mimes, mime):
            return path, mime, suffix
    raise UsageError(f"{taker} was given {path}, which is not {wanted} file. Convert it, or log it as a File.")


def _numbers(value: Any, takes: str) -> NDArray[Any]:
    def host(each: Any) -> Any:
        if framework := registry.of_array(each):
            return framework.to_numpy(each)
        return each.convert("RGBA" if each.has_transparency_data else "RGB") if _is_colour_picture(each) else each

    try:
        array = np.asarray([host(each) for each in value] if isinstance(value, list | tuple) else host(value))
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        raise UsageError(f"{takes}, and could not read this {type(value).__name__}: {error}") from error
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise UsageError(f"{takes}, not this {type(value).__name__}.")
    return array


def _is_colour_picture(value: Any) -> bool:
    """A PIL image whose own array would not be its colours, as with a palette, or that is RGB already."""
    return hasattr(value, "has_transparency_data") and value.mode not in ("L", "I", "F", "I;16")


def _pixels(value: Any, takes: str) -> NDArray[np.uint8]:
    array = _numbers(value, takes)
    if array.dtype == np.uint8:
        return array
    values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
    finite, white = values[np.isfinite(values)], 255.0 if array.dtype.kind in "iu" else 1.0
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, white)
    if low >= 0 and high <= white:
        low, high = 0.0, white
    shares = (values / 2 - low / 2) / (high / 2 - low / 2 or 1.0)
    return np.rint(255 * np.nan_to_num(shares, nan=0.0).clip(0, 1)).astype(np.uint8)


def _is_batch(pixels: NDArray[np.uint8]) -> bool:
    shape = pixels.shape
    return len(shape) > 3 or (len(shape) == 3 and shape[0] not in _CHANNELS and shape[2] not in _CHANNELS)


def _channels_last(pictures: NDArray[np.uint8], taker: str, layouts: str) -> NDArray[np.uint8]:
    """NHWC. Where both ends could be the channels, the last one is."""
    if pictures.size and pictures.ndim == 3:
        return pictures[..., None]
    if pictures.size and pictures.ndim == 4 and (pictures.shape[3] in _CHANNELS or pictures.shape[1] in _CHANNELS):
        return pictures if pictures.shape[3] in _CHANNELS else pictures.transpose(0, 2, 3, 1)
    raise UsageError(
        f"{taker} takes {layouts} with 1, 3 or 4 channels, and got {len(pictures) if pictures.ndim else 1} of the "
        f"shape {pictures.shape[1:]}. Reshape it, or pick the channels to show."
    )


def _grid(pictures: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = pictures.shape
    columns = math.ceil(math.sqrt(count))
    cells = np.pad(pictures, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    return cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)


def _picture(pixels: NDArray[np.uint8]) -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise UsageError('Logging an array as a picture needs Pillow: pip install "pillion[media]".') from None
    return PIL.Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
