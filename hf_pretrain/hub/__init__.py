"""Model cards, and pushes to the Hub.

A `push` takes a `snapshot` of a saved model, writes its `card`, removes private data by `scrubbing`, and commits the
result to a `repository`. During training, a `queue` does all but the snapshot in the background.
"""
