# nibble for a CPU. From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg NIBBLE_COMMIT=$(git rev-parse HEAD) -t nibble .

FROM debian:12-slim AS build
WORKDIR /src
# The compilers and libraries have a layer of their own, which outlives a change to the sources.
COPY run .
RUN bash -c 'source ./run && install_packages dpkg-dev file'
COPY . .
ARG NIBBLE_COMMIT
RUN NIBBLE_CUDA=0 ./run package

FROM debian:12-slim
RUN --mount=type=bind,from=build,source=/src/build/packages,target=/packages \
    useradd --uid 10001 --user-group --home-dir /var/lib/nibble --shell /usr/sbin/nologin nibble \
    && install -d -o nibble -g nibble /models /var/lib/nibble \
    && apt-get update \
    && apt-get install --yes --no-install-recommends /packages/*.deb curl \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
ENV HF_HOME=/models XDG_STATE_HOME=/var/lib NIBBLE_HOST=0.0.0.0
EXPOSE 8000 50051
# Nothing listens until the model is downloaded.
HEALTHCHECK --interval=5s --start-period=30m \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/ready"]
ENTRYPOINT ["nibble"]
CMD ["serve", "--config", "/etc/nibble/nibble.toml"]
