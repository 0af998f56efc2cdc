# For Kubernetes and other container schedulers: docker build -t dinrec .
# torch's wheels bring CUDA along. For CPUs, add --build-arg EXTRA=cpu.
FROM python:3.11-slim-bookworm
ARG EXTRA=cuda
# Triton and torch.compile build small host programs at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRA,s3]" && pip install --no-cache-dir --no-deps torchrec==1.8.0
