"""Errors for bad files. They are OSErrors, like Pillow's, so a dataset's PIL image is skipped like a file."""


class UnsupportedImageError(OSError):
    """The image's true pixels or mask values cannot be determined."""


class UnknownFormatError(OSError):
    """No Pillow plugin accepts the file. `plugin_errors` has the plugins' own messages, by format."""

    def __init__(
        self,
        message: str = "it is not an image that Pillow reads, or its header is damaged",
        plugin_errors: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.plugin_errors = plugin_errors or {}
