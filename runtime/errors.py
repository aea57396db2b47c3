"""What can go wrong with a device or a launch."""

Triple = tuple[int, int, int]


class DeviceError(RuntimeError):
    """A device cannot be opened or used."""


class LaunchError(RuntimeError):
    """A launch was refused, or its kernel failed. The CPU device also says where."""

    def __init__(
        self,
        message: str,
        line: int | None = None,
        block: Triple | None = None,
        thread: Triple | None = None,
    ) -> None:
        super().__init__(message)
        self.line, self.block, self.thread = line, block, thread


class TimeLimitError(LaunchError):
    """A launch ran past the device's time limit."""

    def __init__(self, kernel: str, seconds: float) -> None:
        super().__init__(f"{kernel} did not finish within the time limit of {seconds:g} s")
