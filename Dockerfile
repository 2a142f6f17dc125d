# NVIDIA's Triton image brings tritonserver and its Python backend, so the embedded server is left out.
ARG TRITON_VERSION=26.10
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3

RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The image's own NumPy stays visible, as its Python backend was built against it.
RUN python3 -m venv --system-site-packages /opt/trireme
ENV PATH=/opt/trireme/bin:$PATH

WORKDIR /src
COPY requirements/server.txt requirements/
RUN pip install --no-cache-dir -r requirements/server.txt

# A long source build. With --build-arg FLASH_ATTN= the image runs on plain torch attention instead.
ARG FLASH_ATTN=flash-attn==2.8.3
RUN if [ -n "$FLASH_ATTN" ]; then \
        pip install --no-cache-dir psutil wheel && pip install --no-cache-dir --no-build-isolation "$FLASH_ATTN"; \
    fi

COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY python_models python_models
RUN pip install --no-cache-dir --no-build-isolation --no-deps . && python3 -c "import trireme.kernels._native"

WORKDIR /data
ENV HF_HUB_CACHE=/data
EXPOSE 8000 8001 8002
ENTRYPOINT ["trireme", "serve", "--hostname", "0.0.0.0"]
