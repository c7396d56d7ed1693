"""`sharing.py SEED PREFIX PILOTCG...`: a pilot that hands its payloads memory and processes in ways chosen by chance.

Each payload stays within its 70 MiB, and is given several times that much of the pilot's.
"""

import ctypes
import mmap
import os
import random
import socket
import subprocess
import sys
import time

SIZE = 96 << 20
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p


def fill(fd, way):
    if way == "write":
        for _ in range(SIZE >> 20):
            os.write(fd, b"x" * (1 << 20))
            time.sleep(0.002)
        return
    os.ftruncate(fd, SIZE)
    with mmap.mmap(fd, 0) as block:
        for _ in range(SIZE >> 20):
            block.write(b"x" * (1 << 20))
            time.sleep(0.002)


def payload(line, seed):
    dice, held = random.Random(seed), [mmap.mmap(-1, 16 << 20)]
    held[0].write(bytes(16 << 20))
    while (message := socket.recv_fds(line, 999, 1))[0]:
        (kind, name, use), fds = message[0].decode().split(), message[1]
        if kind == "segment":
            block = (ctypes.c_char * SIZE).from_address(libc.shmat(int(name), None, 0))
        else:
            fd = fds[0] if fds else int(name) if kind == "inherited" else os.open(name, os.O_RDWR)
            block = mmap.mmap(fd, SIZE)
            if dice.random() < 0.3 and kind != "inherited":
                os.close(fd)
        for at in range(0, SIZE, 4096):
            block[at] = b"x" if kind == "segment" else 120 if use == "rewrite" else block[at]
        held.append(block)
        with open(os.devnull, "wb") as sink:
            sink.write(bytes(dice.choice([0, 4 << 20])))
        if dice.random() < 0.3 and os.fork() == 0:
            time.sleep(0.5)
            os._exit(0)
        time.sleep(0.3)
        line.send(b"done")


def pilot(dice, prefix, pilotcg):
    inherited = libc.memfd_create(b"inherited", 0)
    fill(inherited, "map")
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    helper = 'python3 -c \'import sys; held = b"x" * (96 << 20); sys.stdin.read(); print("lived")\''
    script = f'{helper} <&0 {theirs.fileno()}>&- & exec "$@"'
    job = [sys.executable, __file__, "payload", str(theirs.fileno()), str(dice.random())]
    command = ["bash", "-c", script, "", *pilotcg, "run", "--memory", "70", "--", *job]
    run = subprocess.Popen(command, pass_fds=[theirs.fileno(), inherited], stdin=-1, stdout=-1)
    theirs.close()
    paths, segments = [], []
    for number, kind in enumerate(dice.sample(["named", "named", "passed", "inherited", "segment"], 3)):
        name, fds = inherited, []
        if kind == "segment":
            segments.append(name := libc.shmget(0, SIZE, 0o1600))
            ctypes.memset(address := libc.shmat(name, None, 0), 120, SIZE)
            libc.shmdt(ctypes.c_void_p(address))
        elif kind == "passed":
            fill(fd := libc.memfd_create(b"passed", 0), dice.choice(["write", "map"]))
            fds = [fd]
        elif kind == "named":
            paths.append(name := f"{prefix}{number}")
            fill(fd := os.open(name, os.O_RDWR | os.O_CREAT), dice.choice(["write", "map"]))
            os.close(fd)
        time.sleep(dice.choice([0, 0, 0.5]))
        socket.send_fds(ours, [f"{kind} {name} {dice.choice(['read', 'rewrite'])}".encode()], fds)
        for fd in fds:
            os.close(fd)
        assert ours.recv(9) == b"done"
    ours.close()
    assert (run.wait(), run.communicate()[0]) == (0, b"lived\n")
    assert [libc.shmctl(segment, 0, None) for segment in segments] == [0] * len(segments)
    for path in paths:
        assert os.stat(path).st_blocks * 512 == SIZE
        os.unlink(path)


if sys.argv[1] == "payload":
    payload(socket.socket(fileno=int(sys.argv[2])), sys.argv[3])
else:
    chance = random.Random(sys.argv[1])
    for _ in range(2):
        pilot(chance, sys.argv[2], sys.argv[3:])
    print("all is whole")
