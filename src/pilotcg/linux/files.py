"""Small reads and writes of kernel files."""

from __future__ import annotations

import errno
import fcntl
import os

from pilotcg.errors import Invalid

# These errors say nothing about the file. Taking them for "it is gone" could end a healthy payload.
OUR_OWN_SHORTAGE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def read(path: str, dir_fd: int | None = None) -> str:
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        data = b""
        while chunk := os.read(fd, 1 << 15):
            data += chunk
        return os.fsdecode(data)
    finally:
        os.close(fd)


def write(path: str, value: object, dir_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def try_read(path: str, dir_fd: int | None = None) -> str | None:
    """None if the file is missing, forbidden or unsupported."""
    try:
        return read(path, dir_fd)
    except OSError as error:
        if error.errno in OUR_OWN_SHORTAGE:
            raise
        return None


def try_write(path: str, value: object, dir_fd: int | None = None) -> bool:
    try:
        write(path, value, dir_fd)
    except OSError as error:
        if error.errno in OUR_OWN_SHORTAGE:
            raise
        return False
    return True


def try_list(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError as error:
        if error.errno in OUR_OWN_SHORTAGE:
            raise
        return []


def counters(text: str | None) -> dict[str, int]:
    """The `name number` lines of a file such as memory.stat or /proc/meminfo."""
    rows = (line.split() for line in (text or "").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def replace(path: str, data: bytes, mode: int = 0o666) -> None:
    """Write a regular file so that readers see all of it or none."""
    temporary = os.path.join(os.path.dirname(path), f".pilotcg-{os.urandom(6).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except OSError as error:
        if os.path.lexists(temporary):
            os.unlink(temporary)
        error.filename = path
        raise


def write_output(path: str, data: bytes) -> None:
    """Write where a user said. A failure leaves the old file whole, and a link, a pipe or a device stays what it is."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:
            file.write(data)
    else:
        replace(
            os.path.realpath(path), data, os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o666
        )


def lock(fd: int) -> bool:
    """False if another process has the file's lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some network filesystems cannot lock a directory
    return True


def try_lock(path: str) -> int | None:
    """A descriptor that holds the directory's lock, or None if another process has it."""
    if lock(fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY)):
        return fd
    os.close(fd)
    return None


def close_all_but(keep: set[int]) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in keep:
            try:
                os.close(fd)
            except OSError:
                pass  # the listing's own descriptor


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise Invalid(f"the current directory has been deleted. Give {path} as an absolute path") from None


def fill_standard_fds() -> None:
    """Put /dev/null on any that is closed, or a socket could become standard error. It closes at exec."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
