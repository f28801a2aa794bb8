"""Streams: iterators that fetch the coming batches in the background, and can save and resume.

cursor.py has what every stream shares, and prefetch.py does the fetching.
With look_ahead, rounds.py decides which steps share a forward pass.
`Client.batches` is stream.py, which gets each step's request from plan.py.
`Client.prepare_each` is loader.py. To follow a resume, start at epochs/__init__.py.
"""
