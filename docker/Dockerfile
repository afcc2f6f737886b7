# From the repository's root: docker build --file docker/Dockerfile --tag preheat .
FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY shaders shaders
RUN python -m venv /opt/preheat \
    && /opt/preheat/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM mambaorg/micromamba:2.3.3 AS llama
ARG LLAMA_CPP_VERSION=9222
USER root
# The cpu variant has the Vulkan backend. Naming it keeps out the CUDA variants, which bring gigabytes of libraries.
RUN micromamba create --yes --prefix /opt/llama.cpp --override-channels --channel conda-forge \
    "llama.cpp=${LLAMA_CPP_VERSION}=cpu*"
# llama-server loads none of these. MKL's kernels all stay, since it picks one by the processor that it finds.
WORKDIR /opt/llama.cpp
RUN find bin ! -type d ! -name llama-server -delete \
    && rm -rf include sbin lib/libmkl_blacs* lib/libmkl_scalapack* lib/libmkl_sequential* lib/libmkl_tbb_thread*

FROM python:3.12-slim-bookworm
# The Vulkan loader; Mesa's drivers for AMD and Intel; and what NVIDIA's driver, which its runtime mounts, links to.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers libegl1 libxext6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home preheat \
    && install --directory --owner preheat --mode 700 /cache /models
# Its libraries name this prefix, so it keeps its path.
COPY --from=llama /opt/llama.cpp /opt/llama.cpp
RUN ln -s /opt/llama.cpp/bin/llama-server /usr/local/bin/llama-server
COPY --from=build /opt/preheat /opt/preheat
ENV PATH=/opt/preheat/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility \
    HF_HOME=/models \
    PREHEAT_CACHE_DIR=/cache \
    PREHEAT_HOST=0.0.0.0
USER 10001
VOLUME ["/cache", "/models"]
EXPOSE 8000
# The port opens once the model is downloaded and loaded.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["preheat", "serve"]
