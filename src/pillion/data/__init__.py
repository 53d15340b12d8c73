"""Passes over the training data that can be taken up in the middle.

A replay iterates the pass from the state that it opened with. `tf.data` takes a new seed for each pass, by a count that
cannot be set, so its earlier passes are opened again first.

A wrapper around one loader runs through the whole pass again, so that its counters come out the same, but the loader
hands it one batch over and over and loads nothing. If the wrapper's variables or its last items then differ, it has
kept something of the batches, and the pass is replayed.

A stream's own state is checked, because a state can leave things out. pillion keeps the state from before the last
item, loads it, and fetches that item again. If the item differs, it replays the pass instead.
"""
