ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
# For llvm-profdata. A builder that cannot get it goes on without a profile, and release/build warns of that.
RUN rustup component add llvm-tools || true
ARG LLVM_PROFDATA
WORKDIR /src
COPY . .
# The target is the builder's own, so `--platform linux/arm64` works too.
RUN --mount=type=cache,target=/src/target release/build /anteroom

FROM scratch
COPY --from=build /anteroom /anteroom
USER 65532:65532
ENTRYPOINT ["/anteroom"]
CMD ["sidecar"]
