"""Every expected failure. A message is one line that names the cause and the remedy."""


class Error(Exception):
    """Base of every failure that quantkit expects."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot be used."""


class FormatError(Error):
    """A file is damaged, incomplete or not what its name says."""


class UnsupportedError(Error):
    """The input is valid, but needs a type, architecture or device that quantkit lacks."""


class StorageError(Error):
    """A file could not be found, read, written or downloaded."""


class FileChangedError(StorageError):
    """A file was overwritten or cut short while it was in use."""


class TemplateError(Error):
    """A chat template is missing, does not compile or refused the conversation."""


class ContextFullError(Error):
    """The tokens do not fit in the context."""


class NumericError(Error):
    """A computation gave NaN or infinity."""


class DeviceError(Error):
    """A GPU, its driver or its compiler is missing or has failed."""


class DeviceMemoryError(DeviceError):
    """A GPU has too little free memory."""


class RankError(Error):
    """Another process of a pipeline has failed, or cannot be reached."""
