class Job:
    def __init__(
        self,
        fields: dict[str, int | float],
        table: int,
        precise: bool,
        device: int,
        most_teams: int,
        /,
    ) -> None: ...
    @property
    def teams(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def control_words(self) -> int: ...
    def launch(self, memory: int, control: int, stream: int, /) -> None: ...
