"""`fuse.py DIRECTORY SECONDS`: an empty FUSE mount that answers each look-up after SECONDS, until its input ends."""

import ctypes
import os
import select
import struct
import sys

LOOKUP, GETATTR, INIT = 1, 3, 26
UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT and BATCH_FORGET

directory, delay = sys.argv[1], float(sys.argv[2])
device, libc = os.open("/dev/fuse", os.O_RDWR), ctypes.CDLL(None)
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other" % device
assert libc.mount(b"slow", directory.encode(), b"fuse", 0, options) == 0
print("mounted", flush=True)
while 0 not in select.select([device, 0], [], [])[0]:
    _, operation, number = struct.unpack_from("IIQ", os.read(device, 1 << 20))
    body, error = b"", 0
    if operation == INIT:
        body = struct.pack("IIIIHHI", 7, 22, 0, 0, 16, 12, 4096)
    elif operation == GETATTR:
        body = struct.pack("QII6Q10I", 60, 0, 0, 1, *[0] * 8, 0o40755, 2, 0, 0, 0, 4096, 0)
    elif operation == LOOKUP:
        error = -2
        select.select([0], [], [], delay)
    elif operation in UNANSWERED:
        continue
    else:
        error = -38
    os.write(device, struct.pack("IiQ", 16 + len(body), error, number) + body)
os.close(device)
libc.umount2(directory.encode(), 2)
