ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
COPY app.rs /
RUN rustc --edition 2024 -D warnings -C opt-level=1 -C strip=symbols -C target-feature=+crt-static -o /app /app.rs

FROM scratch
COPY --from=build /app /app
USER 1000:1000
ENTRYPOINT ["/app"]
