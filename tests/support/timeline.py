"""A stand-in for a card's queue. Work takes the time that it says, so no test reads a clock."""

from types import SimpleNamespace


class Timeline:
    """`log` has a work's name for each call, `|` for an event, and brackets around a replay."""

    def __init__(self):
        self.log, self.now = "", 0.0

    def work(self, name, *seconds):
        """Its calls take these times, and from then on the last."""
        left = list(seconds)

        def call():
            self.log += name
            self.now += left.pop(0) if left[1:] else left[0]

        return call

    def record(self):
        self.log += "|"
        moment = self.now
        return SimpleNamespace(moment=moment, seconds_since=lambda earlier: moment - earlier.moment)

    def graph(self, work, brackets="[]"):
        def replay():
            self.log += brackets[0]
            work()
            self.log += brackets[1]

        return replay
