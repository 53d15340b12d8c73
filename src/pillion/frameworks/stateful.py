"""Objects that bring their own `state_dict` and `load_state_dict`."""

from typing import Any

from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk


class StatefulAdapter(Adapter):
    kind = "stateful"
    may_fail = True

    def accepts(self, value: Any) -> bool:
        methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
        return not isinstance(value, type) and all(map(callable, methods))

    def state(self, value: Any, context: Context) -> Any:
        return value.state_dict()

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        # A copy, because many objects adopt or consume what they load.
        state = planner.plan_anew(saved.state, live.state_dict())
        refusal = planner.mismatch(f"was refused by {type(live).__name__}.load_state_dict (the reason is above)")

        def restore() -> Any:
            loaded = state()
            try:
                live.load_state_dict(loaded)
            except Exception as error:
                raise refusal from error
            return live

        return restore
