# NVIDIA's Triton image brings tritonserver and its Python backend, so the embedded server is left out.
ARG TRITON_VERSION=26.10
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3

# The compiler stays: the Triton language builds its launchers when the server starts.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/trireme
# The base image's PYTHONPATH has the packages of its DALI backend, which would come before ours.
ENV PATH=$VIRTUAL_ENV/bin:$PATH PYTHONPATH=""
WORKDIR /src

# The image's own NumPy stays visible, as its Python backend was built against it.
# torch brings a Triton language of its own choice. Ours is the one that the kernels are tested with.
COPY requirements/server.txt requirements/
RUN python3 -m venv --system-site-packages "$VIRTUAL_ENV" \
    && pip install --no-cache-dir -r requirements/server.txt \
    && pip install --no-cache-dir --no-deps triton==3.6.0

# Trireme's own kernel does all attention. --build-arg FLASH_ATTN=2.8.3 adds flash-attn, which may compile for hours.
ARG FLASH_ATTN=""
ARG MAX_JOBS=4
RUN if [ -n "$FLASH_ATTN" ]; then \
        pip install --no-cache-dir einops==0.8.1 wheel==0.45.1 \
        && pip install --no-cache-dir --no-build-isolation --no-deps "flash-attn==$FLASH_ATTN"; \
    fi

COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY python_models python_models
RUN pip install --no-cache-dir --no-build-isolation --no-deps . \
    && python3 -c "import trireme.kernels._native"

RUN useradd --non-unique --uid 1000 --create-home trireme \
    && install -d -o trireme /data
USER 1000
WORKDIR /data
# Compiled kernels and converted tokenizers go outside /data, which may be read-only.
ENV HF_HUB_CACHE=/data HOME=/home/trireme TRIREME_HOSTNAME=0.0.0.0 PORT=80
EXPOSE 80 8000 8001 8002
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python3", "-m", "trireme.repository.health"]
# NVIDIA's entrypoint sets up CUDA's forward compatibility with older drivers, and then runs its arguments.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "trireme", "serve"]
