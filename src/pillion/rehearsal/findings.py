"""Reads a replayed step's captures, and says where it first turned non-finite."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pillion.activations.reader import Captures, open_captures
from pillion.console import plural
from pillion.errors import listing
from pillion.rehearsal.replay_probe import BATCH, GRADIENTS
from pillion.state import health
from pillion.state.values import encode_values
from pillion.store.dtypes import Finiteness

_WORDS = {Finiteness.NAN: "NaN", Finiteness.INFINITE: "inf"}


def findings(folder: Path, facts: dict[str, Any]) -> list[str]:
    """`facts` is what the probe told."""
    captures = open_captures(folder, framework="numpy")
    found = [(name, leaves) for name, value in captures.in_order() if (leaves := _nonfinite(value))]
    bad = [(name, max(leaves.values())) for name, leaves in found]
    gradients = list(dict.fromkeys(_gradient_names(found)))
    outputs = [(name, worst) for name, worst in bad if _is_activation(name)]
    if traced := facts["traced"]:
        outputs.sort(key=lambda each: traced.index(each[0]))

    lines = []
    if ruined := facts["ruined_before"]:
        lines.append(f"non-finite before the step: {listing(ruined, 4)}. Replay an earlier step to see why.")
    if in_batch := [worst for name, worst in bad if name == BATCH]:
        lines.append(f"the batch holds {_WORDS[max(in_batch)]}")
    lines += _forward(outputs, facts)
    # Once the forward pass has a NaN, so has the backward pass, from its very beginning.
    if facts["backward"] and all(worst != Finiteness.NAN for _, worst in outputs):
        lines.append(_backward(facts))
    if gradients:
        routine = " (under a loss scaler, an overflow now and then is routine)" if facts["scaled"] else ""
        lines.append(f"non-finite gradients: {listing(gradients, 4)}{routine}")
    if turned := [name for name in facts.get("ruined_after", ()) if name not in ruined]:
        lines.append(f"non-finite after the step: {listing(turned, 4)}")
    return [*(lines or ["all that was captured is finite, and so are the weights"]), *_inventory(captures)]


def _forward(outputs: list[tuple[str, Finiteness]], facts: dict[str, Any]) -> Iterator[str]:
    """An inf may be a harmless mask, so the first NaN is named too."""
    first_nan = next((each for each in outputs if each[1] == Finiteness.NAN), None)
    for name, worst in dict.fromkeys(filter(None, [*outputs[:1], first_nan])):
        what = "non-finite output" if (name, worst) == outputs[0] else "NaN"
        source = ", whose input was non-finite already" if name in facts["tainted"] else ""
        yield f"first {what}: {_WORDS[worst]} from {_module(name, facts)}{source}"


def _module(name: str, facts: dict[str, Any]) -> str:
    return (name or "the model itself") + (f" ({facts['types'][name]})" if name in facts["types"] else "")


def _backward(facts: dict[str, Any]) -> str:
    module, given = facts["backward"]
    name = _module(module, facts)
    if given:
        return f"first non-finite gradient: the one that reaches {name}, from the loss or other code outside the model"
    return f"first non-finite gradient: from the backward pass of {name}"


def _inventory(captures: Captures) -> Iterator[str]:
    activations, gradients = sum(map(_is_activation, captures)), sum(map(_is_gradient, captures))
    kept = ["the batch"] * (BATCH in captures) + [plural(activations, "activation"), plural(gradients, "gradient")]
    yield f"kept {', '.join(kept)}: pillion.open_captures({str(captures.path)!r})"
    if BATCH not in captures:
        yield "to keep the batch, take it from run.batches, or call pillion.capture(batch=...)"
    if not activations:
        yield "to keep activations, track the model as a module, or call pillion.capture(name=...) inside it"
    if not gradients:
        yield "to keep gradients, pass them to run.check(of=...), or call pillion.capture(gradients=...)"


def _is_activation(name: str) -> bool:
    return name != BATCH and not _is_gradient(name)


def _is_gradient(name: str) -> bool:
    return f"{name}/".startswith(GRADIENTS)


def _gradient_names(found: list[tuple[str, dict[str, Finiteness]]]) -> Iterator[str]:
    for name, leaves in found:
        if name.startswith(GRADIENTS):
            yield name.removeprefix(GRADIENTS)
        elif _is_gradient(name):  # one tree, from `pillion.capture(gradients=...)`
            yield from leaves


def _nonfinite(value: Any) -> dict[str, Finiteness]:
    arrays = encode_values(value, "value", lenient=True).arrays
    return {path: worst for path, worst in zip(arrays, health.finiteness(arrays.values()), strict=True) if worst}
