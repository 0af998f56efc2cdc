# For Kubernetes and other container schedulers: docker build -t dinrec .
# torch's wheels bring CUDA 13 along, so nodes need NVIDIA driver 580 or later. For CPUs, add --build-arg EXTRA=cpu.
FROM python:3.11-slim-bookworm
ARG EXTRA=cuda
# Triton and torch.compile build small host programs at run time.
# Without libibverbs and its providers, NCCL falls back from InfiniBand and RoCE to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRA,s3]" && pip install --no-cache-dir --no-deps torchrec==1.8.0
