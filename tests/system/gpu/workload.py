"""Usage: workload.py LIBCUDA

A CUDA program that needs only the driver. It prints its pid and the UUIDs of the GPUs that it finds. Then it answers
each line of its input with a line, all in JSON:

    ["compute", ORDINAL]  runs the kernel of `doctor --cuda` on that GPU, and checks the result
    ["take", MIB]         allocates memory on that same GPU; true if it got it
    ["spin", true|false]  keeps that GPU busy between requests, or stops
    ["count"]             the UUIDs that a new child finds, with no variable to hide any
"""

from __future__ import annotations

import ctypes
import json
import os
import random
import select
import subprocess
import sys
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

KERNEL = Path(__file__).resolve().parents[3] / "src/gpu/squares.ptx"
THREADS = 256
# Some milliseconds of work, so that the time between two launches hardly counts.
BUSY_BLOCKS = 1 << 20
OUT_OF_MEMORY, NO_DEVICE = 2, 100


class Cuda:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._kernel, self._results = c_void_p(), c_uint64()
        self._count = c_int()
        if self._call("cuInit", 0, unless=NO_DEVICE):
            self._call("cuDeviceGetCount", byref(self._count))

    def uuids(self) -> list[str]:
        # Only the second version tells a MIG slice from its card.
        function = "cuDeviceGetUuid_v2" if hasattr(self._library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        found = []
        for ordinal in range(self._count.value):
            uuid = ctypes.create_string_buffer(16)
            self._call(function, uuid, self._device(ordinal))
            found.append(uuid.raw.hex())
        return found

    def compute(self, ordinal: int) -> None:
        context, module, results = c_void_p(), c_void_p(), (c_uint32 * THREADS)()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device(ordinal))
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", byref(module), KERNEL.read_bytes())
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"squares")
        self._call("cuMemAlloc_v2", byref(self._results), c_size_t(ctypes.sizeof(results)))
        offset = random.randrange(1 << 31)
        self.launch(blocks=1, offset=offset)
        self._call("cuMemcpyDtoH_v2", results, self._results, c_size_t(ctypes.sizeof(results)))
        if list(results) != [thread * thread + offset for thread in range(THREADS)]:
            sys.exit("the kernel gives a wrong result")

    def launch(self, blocks: int, offset: int = 0) -> None:
        narrow = c_uint32(offset)
        parameters = (c_void_p * 2)(ctypes.addressof(self._results), ctypes.addressof(narrow))
        self._call("cuLaunchKernel", self._kernel, blocks, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
        self._call("cuCtxSynchronize")

    def take(self, mib: int) -> bool:
        return self._call("cuMemAlloc_v2", byref(c_uint64()), c_size_t(mib << 20), unless=OUT_OF_MEMORY)

    def _device(self, ordinal: int) -> c_int:
        device = c_int()
        self._call("cuDeviceGet", byref(device), ordinal)
        return device

    def _call(self, function: str, *arguments: object, unless: int = 0) -> bool:
        """False if it fails with the error `unless`. Any other error ends the program."""
        code = int(getattr(self._library, function)(*arguments))
        if code not in (0, unless):
            sys.exit(f"{function} fails with CUDA's error {code}")
        return code == 0


def count_in_a_child() -> object:
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return json.loads(subprocess.check_output([sys.executable, "-B", *sys.argv], stdin=subprocess.DEVNULL, env=env))[1]


def main() -> None:
    cuda, is_spinning = Cuda(sys.argv[1]), False
    print(json.dumps([os.getpid(), cuda.uuids()]), flush=True)
    while line := sys.stdin.readline():
        request, *arguments = json.loads(line)
        answer: object = None
        if request == "compute":
            cuda.compute(*arguments)
        elif request == "take":
            answer = cuda.take(*arguments)
        elif request == "spin":
            (is_spinning,) = arguments
        else:
            answer = count_in_a_child()
        print(json.dumps(answer), flush=True)
        while is_spinning and not select.select([sys.stdin], [], [], 0)[0]:
            cuda.launch(BUSY_BLOCKS)


if __name__ == "__main__":
    main()
