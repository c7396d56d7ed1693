"""A pool of workers that fill one block of shared memory."""

import multiprocessing
import os
import time
from multiprocessing import shared_memory

PART = 50 << 20


def fill(name, start):
    block = shared_memory.SharedMemory(name)
    block.buf[start : start + PART : 4096] = b"\1" * (PART // 4096)
    block.close()


if __name__ == "__main__":
    block = shared_memory.SharedMemory(create=True, size=4 * PART)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.starmap(fill, [(block.name, part * PART) for part in range(4)])
        print("up", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
    print(sum(block.buf[::4096]))
    block.close()
    block.unlink()
