ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
COPY app.rs build /
RUN /build /app

FROM scratch
COPY --from=build /app /app
USER 1000:1000
ENTRYPOINT ["/app"]
