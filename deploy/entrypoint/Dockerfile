# Adds anteroom to an app's image as its entrypoint. The app has to listen on $PORT.
ARG ANTEROOM=example.com/anteroom:0.1.0
ARG APP=example.com/app:1.0.0

FROM ${ANTEROOM} AS anteroom

FROM ${APP}
COPY --from=anteroom /anteroom /anteroom
# With `--restart never` the container ends with the app's exit code, and restarts stay kubelet's job.
ENTRYPOINT ["/anteroom", "run", "--listen", "0.0.0.0:8080", "--admin", "127.0.0.1:8024", "--restart", "never", "--"]
# The app's own command.
CMD ["/app"]
