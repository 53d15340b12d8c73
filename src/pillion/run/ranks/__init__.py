"""What it takes for several processes to act as one run.

An ordinary step sends nothing. A rank with a request (a signal, `run.save()`, a failed write) holds at its boundary and
calls a vote through the framework's key-value store. A thread on each rank answers with the first boundary that its
rank has not passed, and all meet at the latest of these.

`Checkpoint`'s saves do not wait for such a vote. For one that is due by the clock, each rank names a boundary a few
steps ahead and trains on. One that is due by steps or epochs needs no word, once the first has shown that all ranks
have that schedule.
"""
