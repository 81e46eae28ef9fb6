"""How a run tells its caller what it is doing."""


class Progress:
    """Says nothing. The command line overrides these; `step` is called from the sites' threads."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def start(self, stage: str, *, sites: int, done: int, rounds: int) -> None:
        """A series of rounds begins, or resumes after `done` of them."""

    def step(self, site: str, share: float) -> None:
        """A site has done this share of the round."""

    def round(self, done: int, loss: float) -> None:
        """A round is stored."""
