ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
# See release/build.
ARG LLVM_PROFDATA
RUN if [ -z "$LLVM_PROFDATA" ] && command -v rustup; then rustup component add llvm-tools; fi
WORKDIR /src
COPY . .
# The target is the builder's own, so `--platform linux/arm64` works too.
RUN --mount=type=cache,target=/src/target,sharing=locked release/build /anteroom

FROM scratch
COPY --from=build /anteroom /anteroom
USER 65532:65532
ENTRYPOINT ["/anteroom"]
CMD ["sidecar"]
