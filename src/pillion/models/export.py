"""`export`: writes a model for another runtime, and keeps it only if that runtime gives the same outputs."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pillion.errors import PillionError, UsageError, listing
from pillion.frameworks import generators, registry, signatures
from pillion.models.sources import path_of
from pillion.models.stored import is_module
from pillion.store import dtypes, files


class ExportError(PillionError):
    """A model could not be exported, or its export computes something else."""


class _Format(NamedTuple):
    framework: str
    suffixes: tuple[str, ...]
    needs: tuple[str, ...] = ()
    extra: str = ""


_FORMATS = {
    "onnx": _Format("torch", (".onnx",), ("onnx", "onnxscript", "onnxruntime"), "onnx"),
    "torch.export": _Format("torch", (".pt2",)),
    "savedmodel": _Format("jax", ("", ".savedmodel"), ("tensorflow",), "tensorflow"),
    "jax.export": _Format("jax", (".jax", ".jaxexport", ".jax_export"), ("flatbuffers",), "jax-export"),
}
_SPELLINGS = {
    **{name.replace(".", ""): name for name in _FORMATS},
    "torch": "torch.export",
    "pt2": "torch.export",
    "jax": "jax.export",
    "tensorflow": "savedmodel",
    "tf": "savedmodel",
}


def export(model: Any, path: str | os.PathLike[str], *, example: Any, format: str | None = None) -> Path:
    """Export a model in eval mode, for any batch size, and check it in its real runtime.

    `format` is "onnx" or "torch.export" for a PyTorch module, and "savedmodel" or "jax.export" for a JAX callable; by
    default it follows from the suffix. `example` is a batch: one argument, a tuple of them, or a dict of keywords.

    In `example`, every array whose first dimension has the length of the first array's gets a batch dimension of any
    size. In JAX the model is any callable on a batch: an NNX module, `jax.vmap(eqx.nn.inference_mode(model))` or
    `lambda x: apply(params, x)`. Its weights become constants, which limits a SavedModel to 2 GB.

    The model is exported in eval mode, and its modes and the global generators are put back. The export is then loaded
    and run on the example, on one item, and on two more than the example has. Integers must be equal. Floats may differ
    by 1e-4 of their size plus 1e-4 of the output's typical magnitude, or by 8 epsilons for 16-bit types. PyTorch's TF32
    is off during the check. On a mismatch, `export` raises and writes nothing, and an older file at the path stays.
    """
    target = path_of(path)
    framework = "torch" if is_module(model) else "jax"
    if framework == "jax" and not (callable(model) and sys.modules.get("jax") is not None):
        raise UsageError(
            f"export takes a PyTorch module or a JAX callable, not a {type(model).__name__}. "
            "For a tree of parameters, pass `lambda x: apply(params, x)`."
        )
    name = _choose(format, target, framework)
    _require_replaceable(target, name)
    with generators.kept(), files.explained("export to", target):
        _require_runtime(name)
        exporter = registry.extension(framework, "exporting").Exporter(model, *_arguments(model, example))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=files.TEMPORARY, dir=target.parent) as scratch:
            draft = Path(scratch, "new", target.name)
            draft.parent.mkdir()
            with exporter.evaluating():
                _write_and_check(exporter, name, draft, target)
            if target.is_dir():
                target.rename(Path(scratch, "old"))
            for each in sorted(draft.parent.iterdir(), key=lambda each: each == draft):  # ONNX keeps 2 GB beside it
                shutil.move(each, target.with_name(each.name))
    return target


def _choose(format: str | None, target: Path, framework: str) -> str:
    own = [name for name, each in _FORMATS.items() if each.framework == framework]
    if format is None:
        name = next((name for name, each in _FORMATS.items() if target.suffix.lower() in each.suffixes), None)
    else:
        name = _SPELLINGS.get("".join(filter(str.isalnum, str(format).lower())))
    if name is None or name not in own:
        asked = f"as {format!r}" if format is not None else f"to {target.name}, going by its suffix"
        choices = " or ".join(f'format="{each}" ({_FORMATS[each].suffixes[0] or "a folder"})' for each in own)
        raise UsageError(f"A {framework} model cannot be exported {asked}. Pass {choices}.")
    return name


def _require_replaceable(target: Path, name: str) -> None:
    if name != "savedmodel":
        if target.is_dir():
            raise UsageError(f"{target} is a folder, and {name} is one file. Name the file.")
    elif target.exists() and not (target.is_dir() and _is_only_an_export(set(os.listdir(target)))):
        raise UsageError(f"{target} holds more than a SavedModel, and would be replaced. Name a new folder.")


def _is_only_an_export(names: set[str]) -> bool:
    return not names or (
        "saved_model.pb" in names and names <= {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    )


def _require_runtime(name: str) -> None:
    for module in _FORMATS[name].needs:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ExportError(
                f"Exporting to {name} needs {module}. Install it with: pip install 'pillion[{_FORMATS[name].extra}]'"
            ) from error


def _arguments(model: Any, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(example) is tuple:
        return example, {}
    if isinstance(example, Mapping):
        with contextlib.suppress(TypeError, ValueError):
            signatures.of(getattr(model, "forward", model)).bind(**example)
            return (), dict(example)
    return (example,), {}


def _write_and_check(exporter: Any, name: str, draft: Path, target: Path) -> None:
    if not (size := exporter.batch_size):
        raise UsageError("example must hold an array whose first dimension is the batch, with at least one item.")
    sizes = dict.fromkeys((size, 1, size + 2))
    doing = "running the model on the example"
    try:
        expected = {}
        for each in sizes:
            expected[each] = exporter.outputs(each)
            doing = "running the model on another batch size"
        doing = "tracing it for any batch size"
        run = exporter.write(name, draft)
        doing = "running the export"
        actual = {each: run(each) for each in sizes}
    except OSError:
        raise
    except Exception as error:
        reason = next(filter(str.strip, str(error).splitlines()), "")
        raise ExportError(
            f"{target} was not written: {doing} failed ({type(error).__name__}: {reason}). The cause is above. "
            "An export needs outputs that are arrays, and no Python branch on an array's values or on the batch size."
        ) from error
    for each in sizes:
        if problem := _disagreement(expected[each], actual[each]):
            raise ExportError(
                f"{target} was not written: on a batch of {each}, {problem}. Look for randomness that eval mode "
                "leaves on, Python state that changes between calls, or a branch on the batch size."
            )


def _disagreement(expected: list[NDArray[Any]], actual: list[NDArray[Any]]) -> str | None:
    if not expected:
        return "the model returns no array to compare"
    shapes, got = ([(each.dtype.name, each.shape) for each in side] for side in (expected, actual))
    if shapes != got:
        return f"the model returns {listing(shapes)}, and its export {listing(got)}"
    for number, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
        wide, tolerance = np.complex128 if wanted.dtype.kind == "c" else np.float64, 0.0
        if dtypes.is_inexact(wanted.dtype.name):
            # Kernels sum in other orders, so each value may be off by a share of the output's scale.
            share = max(1e-4, 8 * float(ml_dtypes.finfo(wanted.dtype).eps))
            wanted, found = wanted.astype(wide), found.astype(wide)
            magnitudes = np.abs(wanted[np.isfinite(wanted)])
            tolerance = share * (float(np.quantile(magnitudes, 0.9)) if magnitudes.size else 0.0) + 1e-7
            wrong = ~np.isclose(found, wanted, rtol=share, atol=tolerance, equal_nan=True)
        else:
            wrong = wanted != found
        if wrong.any():
            with np.errstate(invalid="ignore"):
                gap = np.abs(wanted.astype(wide) - found.astype(wide))[wrong].max()
            return (
                f"the export's output {number} differs from the model's by up to {gap:.3g} (allowed: {tolerance:.3g})"
            )
    return None
