# Build from the repository's root: docker build -f ops/Dockerfile .

FROM python:3.13-slim-bookworm AS build
RUN python -m venv /opt/streams
WORKDIR /source
COPY pyproject.toml README.md ./
COPY schemas schemas
COPY streams streams
# Fewer extras make a smaller image. PACKAGES adds drivers: --build-arg PACKAGES="s3fs gcsfs"
ARG EXTRAS=all
ARG PACKAGES=
RUN /opt/streams/bin/pip install --no-cache-dir ".[$EXTRAS]" $PACKAGES

FROM python:3.13-slim-bookworm
# HTTPS sources are verified against the system's certificates. As the first process, tini reaps
# what a command source leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home streams
COPY --from=build /opt/streams /opt/streams
ENV PATH=/opt/streams/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/streams
ENTRYPOINT ["tini", "-s", "--", "streams"]
CMD ["--help"]
