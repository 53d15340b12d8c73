"""What to tell the user about forgotten state, with the line to paste."""

import keyword
import re
from collections.abc import Collection, Sequence

from pillion.errors import listing
from pillion.frameworks import registry
from pillion.script import marks, objects
from pillion.script.look import Seen
from pillion.script.variables import Variable

_WRAPPERS = {
    "enumerate": "so after a resume its count starts at 0 again. Use run.batch, run.step or run.epoch in its place",
    "islice": (
        "so after a resume it takes all its items again. Use `break` when run.batch has reached the last one, or "
        "run.batches(data, steps=n)"
    ),
    "zip": (
        "so after a resume its other arguments start from their beginning, and it may end before the loop does. Zip "
        "the data inside run.batches, or track pillion.resumable(other) and call next() on it"
    ),
}


def about_wrapper(name: str) -> str:
    return f"{name}() is wrapped around a pillion loop, {_WRAPPERS[name]}."


def about_numbers(names: Sequence[str], *, is_lost: bool) -> str:
    what = "the resume did not bring back" if is_lost else "not tracked, so a resume starts them again:"
    example = _keyword(names[0])
    return (
        f"{what} {listing(names)}. If training depends on one, write s = run.track({example}=...) before the "
        f"outermost loop, and use s.{example}"
    )


def about_change(seen: Seen, tracked: Collection[str]) -> str:
    name = subject(seen).name
    if _keyword(name) in tracked and seen.role == "stateful":
        fault = f"{named(seen)} is no longer the object that was tracked under that name"
    elif _keyword(name) in tracked:
        fault = f"{name} was tracked, but the loop assigns to the variable and not to run.track's namespace"
    else:
        fault = f"{named(seen)} changes from step to step and is not tracked"
    return f"{fault}, so a resume will not be exact. {_remedy(seen, tracked)} {_to_ignore(name)}"


def about_loss(seen: Seen, tracked: Collection[str], *, had_changed: bool) -> str:
    remedy = _remedy(seen, tracked)
    if not had_changed and seen.variable.name not in tracked:
        remedy = (
            "The script now makes it differently. If it is random, seed it and draw nothing under run.once before it. "
            "If it is made from the weights, make it before run.track or track it."
        )
    return f"The resume is not exact: {named(seen)} is not what it was at the checkpoint. {remedy}"


def about_copy(copy: str, original: str) -> str:
    return (
        f"{copy} is copied from {original} after run.track, which in a resumed run has loaded the trained weights by "
        f"then. Make the copy before run.track, or add: run.track({_keyword(copy)}={copy})"
    )


def about_structure(name: str, new: Collection[str], gone: Collection[str]) -> str:
    return (
        f"The structure of {name} has changed inside the loop (new: {listing(new, 3)}; gone: {listing(gone, 3)}), so "
        "a resume will fail: the script builds it as it was. Give it its final structure before run.track (for "
        f"pruning, with prune.identity), or change it between two loops. {_to_ignore(name)}"
    )


def subject(seen: Seen) -> Variable:
    """What to track: for an attribute that a `state_dict` saves, its object."""
    variable, holder = seen.variable, seen.variable.holder
    is_attribute = seen.role == "stateful" and not marks.kind_of(variable.value) and holder is not None
    return holder if holder and is_attribute and objects.has(holder.value, "state_dict") else variable


def named(seen: Seen) -> str:
    variable = subject(seen)
    return f"{variable.name} ({type(variable.value).__name__})"


def _remedy(seen: Seen, tracked: Collection[str]) -> str:
    variable = subject(seen)
    name, value, holder, kind = variable.name, variable.value, variable.holder, marks.kind_of(variable.value)
    word = _keyword(name)
    if kind == "iterator" and not objects.has(value, "load_state_dict"):
        return (
            f"Pass the data to run.batches, or write before the loop: {name} = pillion.resumable(data, repeat=True); "
            f"run.track({word}={name})"
        )
    if seen.role == "stateful" and word in tracked:
        return "Change it in place, or call run.track again before the next loop."
    if kind in ("module", "optimizer") and seen.is_assigned:
        return f"Build it once before the loop, add run.track({word}={name}), and fill it by load_state_dict."
    if kind == "buffer" and not objects.has(value, "load_state_dict"):
        return f"Before the loop, add: run.track({word}=pillion.attrs({name}))"
    if seen.role == "stateful" or (seen.role == "grown" and (registry.of_array(value) or not holder)):
        return f"Before the loop, add: run.track({word}={name})"
    if holder and objects.is_a(holder.value, objects.CONTAINERS):
        return f"Before the loop, add: run.track({_keyword(holder.name)}={holder.name})"
    if holder:
        return f'Before the loop, add: run.track({word}=pillion.attrs({holder.name}, "{variable.key[1]}"))'
    return f"Write s = run.track({word}={name}) before the loop, and s.{word} in place of {name} after that."


def _to_ignore(name: str) -> str:
    return f"(If that is meant: pillion.ForgottenState(ignore=[{name!r}]).)"


def _keyword(name: str) -> str:
    word = "_".join(re.findall(r"[^\W_]+", name.removeprefix("self.")))
    return word if word[:1].isalpha() and not keyword.iskeyword(word) else f"state_{word}"
