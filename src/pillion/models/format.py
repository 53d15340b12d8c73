"""Reads any safetensors file, and writes those that describe themselves. `docs/format.md` has the format."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint, NotFound, StorageError, UsageError
from pillion.frameworks.adapter import ArraySpec, SavedArray
from pillion.models import settings
from pillion.models.stored import Stored, by_key
from pillion.state.decode import reader_of
from pillion.store import dtypes, files, forms, limits, seal, tensorfile

FORMAT = 1

_DESCRIPTION, _CHECKSUM = "pillion", "pillion_checksum"
_BLANK = "0" * 16
_CHECKSUM_AT = 8 + len(f'{{"__metadata__":{{"{_CHECKSUM}":"')
_PLACEMENT = ("device", "sharding")
_PICKLE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")
_FORM = {
    "structure": object,
    "arrays": {str: (str, str, [int], str, dict)},
    "frozen?": {str: str},
    "exact?": dict,
    "class?": forms.Either(None, {"name": str, str: object}),
    "config?": forms.Either(None, dict),
    "bundled?": dict,
    "run_config?": forms.Either(None, dict),
    "settings?": settings.FORM,
    "torch?": {"versions": {str: {str: object}}, "buffers": {str: str}, str: object},
    str: object,
}
_DTYPES = {
    **{code: name for name in dtypes.KNOWN for code, shape in [dtypes.as_safetensors(name, ())] if not shape},
    "U8": "uint8",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def write(path: Path, stored: Stored, description: dict[str, Any]) -> None:
    """Equal values and descriptions give equal bytes. The file appears whole or not at all."""
    tensors: dict[Hashable, tensorfile.Tensor] = {}
    arrays = {}
    for key, array in stored.arrays.items():
        spec = array.spec
        tensor = tensors.setdefault(
            array.identity, tensorfile.Tensor(key, spec.dtype, spec.shape, functools.partial(content, array))
        )
        traits = {name: value for name, value in spec.traits.items() if name not in _PLACEMENT}
        arrays[key] = [tensor.key, spec.dtype, spec.shape, array.framework, traits]
    whole = {"format": FORMAT, **description, "structure": stored.structure, "arrays": arrays}
    try:
        # With a seal of its own, since `model_info` reads no more of the file.
        text = seal.sealed(json.dumps(whole, allow_nan=False, separators=(",", ":")).encode()).decode()
    except ValueError:  # pillion spells these out, so only a file of another making has one
        raise CorruptCheckpoint(f"{stored.label} is malformed: it has a bare NaN or infinity. Use another.") from None
    metadata = {_CHECKSUM: _BLANK, _DESCRIPTION: text}
    if any(array.framework == "torch" for array in stored.arrays.values()):
        metadata["format"] = "pt"  # transformers insists on it
    if len(json.dumps(metadata)) + sum(len(key) + 100 for key in arrays) > limits.RECORD_BYTES:
        raise UsageError(f"The description of {path} is past safetensors' limit of 100 MB. Pass smaller records.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / 'model.safetensors'}.")
    with files.explained("write", path):
        files.make_folder(path.parent)
        with files.replacing(path) as temporary:
            _, checksum = tensorfile.write(temporary, list(tensors.values()), metadata)
            with temporary.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), checksum.encode(), _CHECKSUM_AT)
                files.sync(file.fileno())


def content(array: SavedArray) -> dtypes.Bytes:
    return dtypes.as_bytes(array.read())


class WeightsFile:
    """An open safetensors file whose header agrees with its size."""

    def __init__(self, file: tensorfile.TensorFile) -> None:
        self.path, self._file = file.path, file
        with self._damage_explained():
            metadata = file.header.get("__metadata__") or {}
            self._specs = {key: self._spec(key) for key in file.header if key != "__metadata__"}
            self.description: dict[str, Any] | None = None
            """None for a file that pillion did not write."""
            if _DESCRIPTION in metadata or _CHECKSUM in metadata:
                self.description = limits.parse_json(metadata[_DESCRIPTION])
                self._refuse_newer(self.description["format"])
                forms.require(self.description, _FORM)
                if seal.holds(metadata[_DESCRIPTION].encode()) is False:
                    raise self._wrong_checksum()
        with self.path.open("rb") as raw:
            needed = 8 + int.from_bytes(raw.read(8), "little") + sum(spec.nbytes for spec in self._specs.values())
            size = raw.seek(0, os.SEEK_END)
        if size != needed:
            cause = "was cut short" if size < needed else "is damaged"
            raise CorruptCheckpoint(f"{self.path} {cause}: it has {size:,} bytes, not {needed:,}. Copy it again.")

    def stored(self) -> Stored:
        """Verifies the whole file, if it has a checksum."""
        if self.description is None:
            arrays = {key: self._array(key, spec, "numpy") for key, spec in self._specs.items()}
            return Stored(str(self.path), by_key(arrays), arrays)
        self._verify()
        with self._damage_explained():
            arrays = {}
            for name, (key, dtype, shape, framework, traits) in self.description["arrays"].items():
                if dtype not in dtypes.KNOWN or dtypes.as_safetensors(dtype, tuple(shape))[1] != self._specs[key].shape:
                    raise ValueError(name)
                arrays[name] = self._array(key, ArraySpec(dtype, tuple(shape), dict(traits)), str(framework))
            frozen = dict(self.description.get("frozen", {}))
            versions = self.description.get("torch", {}).get("versions")
            versions = versions if forms.fits(versions, {str: {"version": int, str: object}}) else None
            return Stored(str(self.path), self.description["structure"], arrays, frozen, versions=versions)

    def _spec(self, key: str) -> ArraySpec:
        entry = self._file.header[key]
        if entry["dtype"] not in _DTYPES:
            raise StorageError(f"{self.path} holds {key!r} as {entry['dtype']}, which pillion cannot read. Convert it.")
        if not dtypes.is_shape(entry["shape"]):
            raise ValueError(key)
        spec, (start, end) = ArraySpec(_DTYPES[entry["dtype"]], tuple(entry["shape"]), {}), entry["data_offsets"]
        if type(start) is not int or start < 0 or end - start != spec.nbytes:
            raise ValueError(key)
        return spec

    def _array(self, key: str, spec: ArraySpec, framework: str) -> SavedArray:
        def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
            if out.shape == spec.shape and out.flags.c_contiguous:
                self._file.read_into(key, dtypes.as_bytes(out))
            else:
                reader_of(array.read)(out, offset)

        array = SavedArray(spec, framework, (self.path, key), read_into)
        return array

    def _verify(self) -> None:
        with files.explained("read", self.path), self.path.open("rb") as file:
            head, expected = file.read(_CHECKSUM_AT), file.read(len(_BLANK))
            digest = xxhash.xxh3_64(head + _BLANK.encode())
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest().encode() != expected:
            raise self._wrong_checksum()

    def _wrong_checksum(self) -> CorruptCheckpoint:
        return CorruptCheckpoint(
            f"{self.path} is damaged, or another tool has rewritten it: its checksum is wrong. Copy it again."
        )

    def _refuse_newer(self, version: int) -> None:
        if version > FORMAT:
            raise StorageError(
                f"{self.path} has format {version}, and this pillion reads up to format {FORMAT}. Upgrade pillion."
            )

    @contextlib.contextmanager
    def _damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise CorruptCheckpoint(f"{self.path} is damaged: its header is malformed. Copy it again.") from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[WeightsFile]:
    if not os.path.isfile(path):
        state = "is not a file" if os.path.exists(path) else "does not exist"
        raise NotFound(f"{path} {state}. Give the path of a safetensors file; pillion bundle makes one from a run.")
    with contextlib.ExitStack() as stack:
        with files.explained("read", path):
            try:
                file = stack.enter_context(contextlib.closing(tensorfile.TensorFile(path)))
            except CorruptCheckpoint:
                raise CorruptCheckpoint(f"{path} {_what_it_is(path)}.") from None
            weights = WeightsFile(file)
        yield weights


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(32)
    if head[8:9] == b"{":
        return "was cut short or is damaged: its header is not whole. Copy it again"
    if _PICKLE.match(head):
        return (
            "is a pickle or a zip archive, as torch.save writes. It could run code, so pillion does not open it. "
            "If you trust it, load it yourself and pass the result to pillion.save_model"
        )
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`"
    return "is not a safetensors file. Check the path, or copy it again"
