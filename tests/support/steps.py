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


def mapped(path):
    """Keeps a file in use, as a program does its libraries."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        while True:
            pages[:: mmap.PAGESIZE]
            time.sleep(0.05)


def lazy(mib):
    """Takes memory, and frees it as jemalloc does."""
    held.append(block := mmap.mmap(-1, int(mib) * MIB, mmap.MAP_PRIVATE))
    block[:: mmap.PAGESIZE] = b"x" * (len(block) // mmap.PAGESIZE)
    block.madvise(mmap.MADV_FREE)


def shared(mib):
    held.append(block := mmap.mmap(-1, int(mib) * MIB))
    block[:: mmap.PAGESIZE] = b"x" * (len(block) // mmap.PAGESIZE)


def segment(mib):
    """A System V segment, which outlives this process."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    ctypes.memset(libc.shmat(libc.shmget(0, int(mib) * MIB, 0o1600), None, 0), 1, int(mib) * MIB)


def posix(path, mib):
    """POSIX shared memory that nobody removes."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, int(mib) * MIB)
    held.append(block := mmap.mmap(fd, 0))
    block[:: mmap.PAGESIZE] = b"x" * (len(block) // mmap.PAGESIZE)


def peek(path):
    """Looks through a mapped file, and never at the same page twice."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        for at in reversed(range(0, len(pages), 256 * 1024)):
            pages[at]
            time.sleep(0.025)


def touch(prefix, count):
    for number in range(int(count)):
        os.close(os.open(f"{prefix}{number:0200}", os.O_CREAT))


def miss(directory, count):
    for number in range(int(count)):
        os.access(f"{directory}/{number:0200}", os.F_OK)


def forks(count):
    for _ in range(int(count)):
        if os.fork() == 0:
            hold()


def threads(count):
    import _thread

    _thread.stack_size(64 * 1024)
    for _ in range(int(count)):
        _thread.start_new_thread(hold, ())


def check():
    """Whether all that it holds is still as it was written."""
    say("intact" if all(block[:: mmap.PAGESIZE].strip(b"x") == b"" for block in held) else "damaged")


def work(cpu_seconds, seconds):
    """Computes and sleeps in turns. With a core to itself, that takes `seconds`."""
    busy, idle = float(cpu_seconds) / 40, (float(seconds) - float(cpu_seconds)) / 40
    for _ in range(40):
        done_at = time.process_time() + busy
        while time.process_time() < done_at:
            pass
        time.sleep(idle)


def until(path):
    while not os.access(path, os.F_OK):
        time.sleep(0.2)


def block(fifo):
    """In D state until someone opens the FIFO for writing. A splice holds its pipe's lock while it waits for data."""
    import select
    import socket
    import threading

    (reader, writer), (sender, receiver) = os.pipe(), socket.socketpair()
    threading.Thread(target=os.splice, args=(receiver.fileno(), writer, 1)).start()
    threading.Thread(target=lambda: (os.open(fifo, os.O_RDONLY), sender.send(b"x"))).start()
    os.set_blocking(reader, False)
    while not select.select([reader], [], [], 0.1)[0]:
        try:
            os.read(reader, 1)
            return
        except BlockingIOError:
            pass


def spin():
    while True:
        pass


def burn(seconds):
    while time.process_time() < float(seconds):
        sum(range(10_000))


def half_asleep():
    while True:
        until = time.process_time() + 0.05
        while time.process_time() < until:
            pass
        time.sleep(0.06)


STEPS = {
    **{
        step.__name__: step
        for step in (say, alloc, free, hold, workers, daemon, trap, write, checkpoint, read)
    },
    **{step.__name__: step for step in (rewrite_for_ever, thrash, until, block, spin, burn, half_asleep)},
    **{
        step.__name__: step
        for step in (check, work, mapped, lazy, shared, segment, posix, peek, touch, miss, forks, threads)
    },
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
