"""A payload that does what its arguments say, in order: `steps.py alloc:100 say:full await`."""

import _signal as signal
import mmap
import posix as os  # the os module takes a tenth of a second to import under emulation
import sys
import time

MIB = 1024 * 1024
held = []


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def alloc(mib, pause=0):
    for _ in range(int(mib)):
        block = mmap.mmap(-1, MIB, mmap.MAP_PRIVATE)
        block[:: mmap.PAGESIZE] = b"x" * (MIB // mmap.PAGESIZE)
        held.append(block)
        if pause:
            time.sleep(float(pause))


def free(mib):
    del held[-int(mib) :]


def hold():
    while True:
        time.sleep(3600)


def await_line():
    os.read(0, 1)


def workers(count, mib):
    """Returns once each has its memory."""
    for _ in range(int(count)):
        done, tell = os.pipe()
        if os.fork() == 0:
            alloc(mib)
            os.close(tell)
            hold()
        os.close(tell)
        os.read(done, 1)


def daemon(mib):
    """A grandchild in its own session, with no environment to know it by."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.execve(sys.executable, [sys.executable, "-IS", __file__, "pid", f"alloc:{mib}", "hold"], {})
        os._exit(0)
    os.wait()


def trap(name, *then):
    """On the signal, say so, and do the step in `then`."""

    def handle(*_):
        say("got", name)
        if then:
            do(":".join(then))

    signal.signal(getattr(signal, "SIG" + name), handle)


def write(path, mib):
    with open(path, "wb") as file:
        for _ in range(int(mib)):
            file.write(b"x" * MIB)
        file.flush()
        os.fsync(file.fileno())


def checkpoint(path, mib):
    write(path + ".new", mib)
    os.rename(path + ".new", path)


def read(path):
    with open(path, "rb") as file:
        while file.read(MIB):
            pass


def rewrite_for_ever(path):
    with open(path, "wb", buffering=0) as file:
        while True:
            os.pwrite(file.fileno(), b"x" * 65536, 0)
            os.fsync(file.fileno())


def thrash(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        while True:
            mapped[:: mmap.PAGESIZE]


def until(path):
    while not os.access(path, os.F_OK):
        time.sleep(0.2)


def spin():
    while True:
        pass


STEPS = {
    **{
        step.__name__: step
        for step in (say, alloc, free, hold, workers, daemon, trap, write, checkpoint, read)
    },
    **{step.__name__: step for step in (rewrite_for_ever, thrash, until, spin)},
    "await": await_line,
    "pid": lambda: say(os.getpid()),
    "sleep": lambda seconds: time.sleep(float(seconds)),
    "exit": lambda code: os._exit(int(code)),
    "raise": lambda name: os.kill(os.getpid(), getattr(signal, "SIG" + name)),
}


def do(step):
    name, *arguments = step.split(":")
    STEPS[name](*arguments)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        do(each)
    os._exit(0)
