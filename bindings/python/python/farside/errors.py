"""An exception for each kind of failure. Most are also the built-in exception that fits."""


class Error(RuntimeError):
    """A failure of farside. Its text says what was attempted, why it failed and what to do."""


class InvalidInputError(Error, ValueError):
    """An argument makes no sense."""


class InvalidSettingError(Error, ValueError):
    """A setting has a value that it cannot take, or names something that does not exist."""


class OutOfRangeError(Error, IndexError):
    """An offset or length reaches outside a region or buffer."""


class MisalignedError(Error, ValueError):
    """An atomic or signal word is not aligned to its size."""


class AccessDeniedError(Error, PermissionError):
    """The key or region lacks the right that the operation needs."""


class InvalidKeyError(Error, ValueError):
    """The bytes are not a key: they were cut short or altered."""


class StaleKeyError(Error, LookupError):
    """The key was revoked, its region dropped, or it comes from another process."""


class TruncatedError(Error, ValueError):
    """A message is longer than the buffer that was to receive it."""


class UnknownHandlerError(Error, LookupError):
    """The peer has no handler for an active message."""


class AuthenticationError(Error, ConnectionError):
    """The two sides do not share a secret."""


class UnreachableError(Error, ConnectionError):
    """The address cannot be reached, or no allowed transport works."""


class RejectedError(Error, ConnectionRefusedError):
    """The listener turned the connection down."""


class ClosedError(Error, ConnectionError):
    """The endpoint, listener or team was closed in good order, by either side."""


class PeerLostError(Error, ConnectionError):
    """The peer died, fell silent, or its link failed."""


class ProtocolError(Error, ConnectionError):
    """The peer speaks another protocol version, or broke the protocol."""


class MismatchError(Error):
    """Ranks disagree about a collective call."""


class TimedOutError(Error, TimeoutError):
    """A timeout passed."""


class CancelledError(Error):
    """The operation was cancelled, or its team aborted."""


class LimitExceededError(Error):
    """A limit of farside or of the system was reached."""


class UnsupportedError(Error):
    """This transport, device or kind of region cannot do that."""


class ForkedError(Error):
    """The object was inherited through fork."""


class SystemCallError(Error, OSError):
    """The operating system or a device reported some other failure."""


def of_kind(kind: str, text: str) -> Error:
    """The exception for the name of a Rust `ErrorKind`."""
    name = "SystemCallError" if kind == "System" else f"{kind}Error"
    exception: type[Error] = globals().get(name, Error)
    return exception(text)
