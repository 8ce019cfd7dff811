import platform
import subprocess
import sys

import pytest

PROGRAM = """
import runpy, sys

def megabytes_kept():
    def size():
        return int(open("/proc/self/statm").read().split()[0]) * 4096 >> 20
    before = size()
    bytearray(200 << 20)
    return size() - before

with runpy.run_path(sys.argv[1])["keep_freed_memory"]():
    print(megabytes_kept())
print(megabytes_kept(), int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_during_the_run_and_given_back_after_it():
    from edgedet.train import heap

    answer = subprocess.check_output([sys.executable, "-c", PROGRAM, heap.__file__])
    during, after, resident = map(int, answer.split())
    assert during >= 199 and after <= 1 and resident < 100
