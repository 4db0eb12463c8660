"""Allows about one timed process for each core, since an alarm also counts the wait for one."""

import os
import threading

COUNT = min(len(os.sched_getaffinity(0)), 16)
SLOW_S = 1.0
"""After this long a call stops counting, so that hung ones do not hold up the others."""

free = threading.Semaphore(COUNT)
