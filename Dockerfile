# The sidecar's image by default, and the controller's with `--target controller`.
ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS source
WORKDIR /src
COPY . .
# For --version, since the context has no .git: --build-arg BUILD_COMMIT=$(git rev-parse HEAD)
ARG BUILD_COMMIT
ENV BUILD_COMMIT=$BUILD_COMMIT

FROM source AS build-controller
RUN --mount=type=cache,target=/src/target,sharing=locked release/build-controller /anteroom-controller

FROM source AS build
# See release/build.
ARG LLVM_PROFDATA
RUN if [ -z "$LLVM_PROFDATA" ] && command -v rustup; then rustup component add llvm-tools; fi
# The target is the builder's own, so `--platform linux/arm64` works too.
RUN --mount=type=cache,target=/src/target,sharing=locked release/build /anteroom

FROM scratch AS controller
COPY --from=build-controller /anteroom-controller /anteroom-controller
USER 65532:65532
ENTRYPOINT ["/anteroom-controller"]

FROM scratch
COPY --from=build /anteroom /anteroom
USER 65532:65532
ENTRYPOINT ["/anteroom"]
CMD ["sidecar"]
