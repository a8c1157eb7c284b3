"""Says what this machine lacks to run the bundle of scripts/gpu-check.

gpu_machine.py GLIBC CUDA CAPABILITY, the least of each, as in: 2.34 13 75
gpu_machine.py --count, which only prints the number of GPUs
"""

import ctypes
import platform
import sys

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def numbers(version):
    return [int(each) for each in version.split(".")]


def check_libc(needed):
    name, version = platform.libc_ver()
    if name != "glibc" or numbers(version) < numbers(needed):
        found = f"{name} {version}".strip() or "another C library"
        sys.exit(
            f"the bundle needs glibc {needed}, and this machine has {found}; "
            "make it on a system that is as old"
        )


def ask(call, *arguments):
    """Each call of the driver gives its number through its first argument."""
    answer = ctypes.c_int()
    if (status := call(ctypes.byref(answer), *arguments)) != 0:
        sys.exit(f"{call.__name__} fails with CUDA error {status}; check that `nvidia-smi` works")
    return answer.value


def load_driver():
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"there is no NVIDIA driver ({error}); check that `nvidia-smi` works")


def count_gpus(driver):
    if (status := driver.cuInit(0)) != 0 or (count := ask(driver.cuDeviceGetCount)) == 0:
        sys.exit(f"the driver finds no GPU (CUDA error {status}); check that `nvidia-smi` works")
    return count


def check_gpus(cuda, capability):
    driver = load_driver()
    major, minor = divmod(ask(driver.cuDriverGetVersion) // 10, 100)
    if major < cuda:
        sys.exit(
            f"the bundle needs a driver for CUDA {cuda}, and this one is for {major}.{minor}; "
            "upgrade it, or make the bundle with an older toolkit"
        )
    for gpu in range(count_gpus(driver)):
        handle = ask(driver.cuDeviceGet, gpu)
        found = 10 * ask(driver.cuDeviceGetAttribute, CAPABILITY_MAJOR, handle)
        found += ask(driver.cuDeviceGetAttribute, CAPABILITY_MINOR, handle)
        if found < capability:
            sys.exit(
                f"the bundle needs sm_{capability} or later, and GPU {gpu} is sm_{found}; "
                "leave it out of CUDA_VISIBLE_DEVICES, or make the bundle with an older toolkit"
            )
        print(f"GPU {gpu} is sm_{found}, with a driver for CUDA {major}.{minor}")


def check_cublas(cuda):
    """The other checks can do without."""
    try:
        ctypes.CDLL(f"libcublas.so.{cuda}")
    except OSError as error:
        print(
            f"the C example will fail without cuBLAS {cuda} ({error}); install a PyTorch for "
            f"CUDA {cuda}, or add it to LD_LIBRARY_PATH",
            file=sys.stderr,
        )


def main(glibc, cuda, capability):
    check_libc(glibc)
    check_gpus(int(cuda), int(capability))
    check_cublas(cuda)


if __name__ == "__main__":
    if sys.argv[1:] == ["--count"]:
        print(count_gpus(load_driver()))
    else:
        main(*sys.argv[1:])
