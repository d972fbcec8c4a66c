ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
# The dependencies get a layer of their own, built against empty files for each target that Cargo.toml names.
COPY Cargo.toml Cargo.lock ./
RUN mkdir -p src tests/it tests/simulation tests/bench /scratch/tmp \
    && touch src/lib.rs tests/it/main.rs tests/simulation/main.rs tests/bench/main.rs \
    && cargo build --release --locked --lib
COPY config config
COPY src src
# A copied file keeps its date, which would make the empty library look up to date.
RUN touch src/lib.rs && cargo build --release --locked

FROM ${RUNTIME_IMAGE}
COPY --from=build /build/target/release/dsql-mirror /usr/local/bin/dsql-mirror
# The index spills to /tmp. Fargate gives a mount the owner of the image's VOLUME, or else root.
COPY --from=build --chown=65532:65532 /scratch/ /
VOLUME ["/tmp"]
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV DSQL_MIRROR__HTTP__LISTEN=0.0.0.0:9090
EXPOSE 9090
HEALTHCHECK --interval=30s --timeout=5s --start-period=10s CMD ["/usr/local/bin/dsql-mirror", "healthcheck"]
ENTRYPOINT ["/usr/local/bin/dsql-mirror"]
CMD ["run"]
