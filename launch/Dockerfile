# docker build --file launch/Dockerfile --tag registry.example.com/shardline:0.1.0 .
FROM python:3.11-slim-bookworm

# Triton compiles against Python's headers at first use. This base image has them, where Debian's
# own Python needs python3-dev. g++ brings `cc`, for Triton and for nodes without a driver.
# KubeRay's probes call wget, and Ray's cluster launcher calls ssh and rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && echo '#include <Python.h>' > /tmp/check.c \
    && cc -fsyntax-only -I"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" /tmp/check.c \
    && rm /tmp/check.c

# No venv: Ray's launcher uses a login shell, which resets PATH. The user cannot write bytecode here.
COPY requirements.txt /opt/shardline/
RUN pip install --no-cache-dir --compile --requirement /opt/shardline/requirements.txt
COPY . /opt/shardline/
RUN pip install --no-cache-dir --compile --no-deps --no-build-isolation /opt/shardline \
    && useradd --create-home --uid 1000 --shell /bin/bash shardline

# Some clusters, such as GKE, mount the driver under /usr/local/nvidia.
ENV HOME=/home/shardline \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    RAY_JOB_STOP_WAIT_TIME_S=300 \
    RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /home/shardline
CMD ["shardline", "--help"]
