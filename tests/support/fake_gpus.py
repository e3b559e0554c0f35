"""A stand-in for NVIDIA's driver library, which lists GPUs and runs nothing on them."""

import subprocess

H100 = "NVIDIA H100", 9, 0
L40S = "NVIDIA L40S", 8, 9
T4 = "Tesla T4", 7, 5

_SOURCE = """
#include <stdlib.h>
#include <string.h>
static const struct { const char *name; int major, minor; } gpus[] = {GPUS};
static int visible[16], count;
int cuInit(unsigned flags) {  /* Only UUIDs hide a GPU. */
    char *listed = getenv("CUDA_VISIBLE_DEVICES"), start[] = "GPU-?";
    for (int n = count = 0; n < sizeof gpus / sizeof *gpus; n++) {
        start[4] = '0' + n;
        if (!listed || *listed != 'G' || strstr(listed, start)) visible[count++] = n;
    }
    return ERROR;
}
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *found) { *found = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible[index]; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    strncpy(name, gpus[device].name, size);
    return 0;
}
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11 * device, 16); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? gpus[device].major : attribute == 76 ? gpus[device].minor : -1;
    return 0;
}
"""


def fake_gpus(folder, *gpus, version=13000, error=0):
    """Return the environment variables under which new processes find these GPUs."""
    folder.mkdir(parents=True)
    listed = ",".join(f'{{"{name}", {major}, {minor}}}' for name, major, minor in gpus)
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-xc", "-"]
    command += [f"-DGPUS={listed}", f"-DVERSION={version}", f"-DERROR={error}"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def uuid_of(index):
    digit = f"{index:x}"
    return "-".join(["GPU", *(digit * length for length in (8, 4, 4, 4, 12))])
