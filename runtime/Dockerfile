# Build from the repository's root:
#   docker build -f runtime/Dockerfile --target cpu  -t batchyard:0.1.0 .        operator and CPU pods
#   docker build -f runtime/Dockerfile --target cuda -t batchyard:0.1.0-cuda .   GPU pods
# BASE is any image with Python 3.11 or later and pip.
ARG BASE=docker.io/library/python:3.11-slim

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1
# The root filesystem is read-only in a pod, so what is not compiled now is compiled at every
# start. pip compiles what it installs, but the slim images ship the standard library bare.
RUN python -m compileall -q -x 'site-packages|lib2to3|/test/' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo 'batchyard:x:65532:65532::/tmp:/usr/sbin/nologin' >>/etc/passwd \
    && echo 'batchyard:x:65532:' >>/etc/group
EXPOSE 8000 8001 8002
ENTRYPOINT ["batchyard"]
CMD ["--help"]

FROM base AS build
# pip reads these, so a build can use a mirror, or a folder of wheels and no network.
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY . /source
RUN pip wheel --quiet --no-deps --wheel-dir /dist /source

# Dependencies get a layer of their own, which a change to the code does not rebuild.
FROM base AS requirements
COPY pyproject.toml constraints.txt /requirements/
WORKDIR /requirements
RUN python -c 'import tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], sep="\n", file=open("cpu.txt", "w")); \
print("-r cpu.txt", *project["optional-dependencies"]["cuda"], sep="\n", file=open("cuda.txt", "w"))'

FROM base AS cuda
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
RUN --mount=type=bind,from=requirements,source=/requirements,target=/requirements \
    pip install --quiet -c /requirements/constraints.txt -r /requirements/cuda.txt
RUN --mount=type=bind,from=build,source=/dist,target=/dist pip install --quiet --no-deps /dist/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532

FROM base AS cpu
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
# ONNX Runtime's GPU providers are most of its size, and cannot load without CUDA's libraries.
RUN --mount=type=bind,from=requirements,source=/requirements,target=/requirements \
    pip install --quiet -c /requirements/constraints.txt -r /requirements/cpu.txt \
    && find "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/onnxruntime" \
        \( -name '*_providers_cuda.so' -o -name '*_providers_tensorrt.so' \) -delete
RUN --mount=type=bind,from=build,source=/dist,target=/dist pip install --quiet --no-deps /dist/*.whl
USER 65532:65532
