"""The reasons for which a waiting call ends without a result."""

from ddpm_prep.errors import Busy, Error


class Cancelled(Error):
    """The caller cancelled, ran out of time or vanished."""


class TurnedAway(Busy):
    """The queue for the models is full. The caller should try again after `come_back_in_s`."""

    def __init__(self, come_back_in_s: float) -> None:
        super().__init__("the server is busy: the queue for its models is full")
        self.come_back_in_s = come_back_in_s
