"""Looks at the user's script from outside: its frames, its variables and its bytecode. It calls none of its code.

`ForgottenState` and the drill share `look.py`, which gives each variable a role and a mark. The other files each answer
a question:

- `frames.py`, `variables.py`, `objects.py`: what can the script reach?
- `holdings.py`: which of that does a checkpoint bring back?
- `bytecode.py`, `flow.py`: which variables does a step read before it assigns them?
- `marks.py`: is it made to hold state, and has it changed?
- `lookout.py`, `advice.py`: what differs from the first look, or from the checkpoint's, and what is the user told?

Data is not looked at but carried: `frameworks/writes.py` finds the variables that its code writes, and
`frameworks/carried.py` saves them. That is below `script/`, since loader workers need it.
"""
