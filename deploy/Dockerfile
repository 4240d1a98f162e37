# Build from the repository's root.
#   CPU:   docker build -f deploy/Dockerfile -t lgmf .
#   CUDA:  docker build -f deploy/Dockerfile -t lgmf:cuda --build-arg TORCH=cu132 .
# PyTorch's CUDA wheels bring their own libraries, so one base image serves both.
FROM python:3.15-slim AS build
ARG TORCH=cpu
ENV PATH=/opt/lgmf/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
COPY pyproject.toml constraints.txt README.md /source/
RUN python -m venv /opt/lgmf \
    && pip install --no-deps --constraint /source/constraints.txt torch \
        --index-url "https://download.pytorch.org/whl/${TORCH}"
COPY lgmf_core /source/lgmf_core
COPY client /source/client
COPY server /source/server
RUN pip install --constraint /source/constraints.txt /source

FROM python:3.15-slim
COPY --from=build /opt/lgmf /opt/lgmf
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --create-home lgmf \
    && install -d -o lgmf -g lgmf -m 700 /var/lib/lgmf /demo
ENV PATH=/opt/lgmf/bin:$PATH PYTHONUNBUFFERED=1 MPLCONFIGDIR=/tmp/matplotlib XDG_CACHE_HOME=/tmp
USER 10001
WORKDIR /var/lib/lgmf
CMD ["lgmf-client", "--help"]
