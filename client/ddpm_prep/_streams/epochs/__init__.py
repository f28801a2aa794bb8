"""Begins and resumes the epochs of the trainer's own loader, for `prepare_each`.

A saved position (position.py) says which of the epoch's samples were consumed. There are three
ways to say so, each a subclass of `Epochs` (base.py). choosing.py picks the best for a loader:

- by_indices.py: a map-style DataLoader. The position holds the epoch's order of indices.
- by_own_state.py: a loader with `state_dict`. The position holds that state.
- by_checksums.py: any other iterable. The position holds a checksum of each consumed item.

`load_state_dict` only checks the position and keeps it. At the next batch, the reader (reading.py)
calls `Epochs.resume`, which returns an iterator over the rest of the epoch.

A resume skips only what it knows to have been consumed. When in doubt it gives an item again, with
new noise, because noise depends on the stream's step and the step never goes back.
"""
