"""Extended attributes of an open file. Python offers them on Linux alone, so macOS gets them from its C library."""

import ctypes
import errno
import os
import sys

# These belong to the host, and only root or the system could put them back.
_HOSTS_OWN = (b"security.", b"trusted.", b"com.apple.provenance", b"com.apple.macl", b"com.apple.rootless")
_NONE_THERE = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENODATA, getattr(errno, "ENOATTR", errno.ENODATA))
_LIBC = ctypes.CDLL(None, use_errno=True)


def _darwin(name: str, *arguments: object) -> int:
    if sys.platform == "darwin":
        function = getattr(_LIBC, name)
        function.restype = ctypes.c_ssize_t if name in ("flistxattr", "fgetxattr") else ctypes.c_int
        if (result := int(function(*arguments))) >= 0:
            return result
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def _fetched(name: str, before: tuple[object, ...], after: tuple[int, ...]) -> bytes:
    """The first call gives the size."""
    buffer = ctypes.create_string_buffer(_darwin(name, *before, None, ctypes.c_size_t(0), *after))
    size = _darwin(name, *before, buffer, ctypes.c_size_t(len(buffer)), *after) if len(buffer) else 0
    return buffer.raw[:size]


def _names(descriptor: int) -> list[bytes]:
    if hasattr(os, "listxattr"):
        return [os.fsencode(name) for name in os.listxattr(descriptor)]
    return _fetched("flistxattr", (descriptor,), (0,)).split(b"\0")[:-1]


def _value(descriptor: int, name: bytes) -> bytes:
    if hasattr(os, "getxattr"):
        return os.getxattr(descriptor, name)
    return _fetched("fgetxattr", (descriptor, name), (0, 0))


def read(descriptor: int) -> tuple[tuple[bytes, bytes], ...]:
    try:
        names = sorted(name for name in _names(descriptor) if not name.startswith(_HOSTS_OWN))
        return tuple((name, _value(descriptor, name)) for name in names)
    except OSError as error:
        if error.errno in _NONE_THERE:
            return ()
        raise


def write(descriptor: int, name: bytes, value: bytes) -> None:
    if hasattr(os, "setxattr"):
        os.setxattr(descriptor, name, value)
    else:
        _darwin("fsetxattr", descriptor, name, value, ctypes.c_size_t(len(value)), 0, 0)


def remove(descriptor: int, name: bytes) -> None:
    if hasattr(os, "removexattr"):
        os.removexattr(descriptor, name)
    else:
        _darwin("fremovexattr", descriptor, name, 0)
