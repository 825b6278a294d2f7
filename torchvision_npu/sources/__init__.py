"""One file for each kind of input. `records/source.py` says what a source has to answer."""
