# From the repository's root: docker build --file docker/Dockerfile --tag preheat .
FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY shaders shaders
RUN python -m venv /opt/preheat \
    && /opt/preheat/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim-bookworm
# The Vulkan loader; Mesa's drivers for AMD and Intel; and what NVIDIA's driver, which its runtime mounts, links to.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers libegl1 libxext6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home preheat \
    && install --directory --owner preheat --mode 700 /cache /models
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
