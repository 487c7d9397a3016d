ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# The target is the builder's own, so `--platform linux/arm64` works too. Naming it keeps the static flag away from
# build scripts and macros.
RUN --mount=type=cache,target=/src/target \
    target="$(rustc --print host-tuple)" && \
    RUSTFLAGS="-C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs" \
    cargo build --release --locked --target "$target" && \
    cp "target/$target/release/anteroom" /anteroom

FROM scratch
COPY --from=build /anteroom /anteroom
USER 65532:65532
ENTRYPOINT ["/anteroom"]
CMD ["sidecar"]
