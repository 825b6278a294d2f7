"""What is to be computed, as plain values: a record is a source of pixels and the steps to run on them."""


class Declined(Exception):
    """The only signal that causes a fall-back. `profile()` shows its reason, which may be a `Reason`."""

    @property
    def reason(self) -> str:
        return self.args[0]
