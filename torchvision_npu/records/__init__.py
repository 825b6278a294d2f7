"""What is to be computed, as plain values: a record is a source of pixels and the steps to run on them."""


class Declined(Exception):
    """The only signal that causes a fall-back. Its message is the reason that `profile()` shows.

    A reason names no file and no size, so that a long run's profile stays a few rows.
    """
