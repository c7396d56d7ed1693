"""waiter.py [SIGNAL [pool]]"""

import multiprocessing
import os
import signal
import sys
import time


def wait():
    os.write(1, b"up\n")
    while not os.path.exists("go"):
        time.sleep(0.05)


if sys.argv[1:]:
    signal.signal(getattr(signal, f"SIG{sys.argv[1]}"), lambda *_: os.write(1, b"heard\n"))
if sys.argv[2:]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        wait()
        print(sum(pool.map(abs, range(100))))
else:
    wait()
