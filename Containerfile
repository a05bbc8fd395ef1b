# llama-server and the other tools in /app, where llama-swap's images have them. See docs/releasing.md.
ARG BUILDER=ubuntu:24.04
ARG RUNTIME=ubuntu:24.04

FROM node:24-bookworm-slim AS node

FROM ${BUILDER} AS build
ARG BACKEND=cpu
COPY --from=node /usr/local /usr/local
COPY . /src
RUN /src/scripts/container build "$BACKEND" /out

FROM ${RUNTIME}
ARG BACKEND=cpu
COPY scripts/container /tmp/container
RUN /tmp/container runtime "$BACKEND" && rm /tmp/container
COPY --from=build /out /opt/llamaroll
COPY LICENSE /opt/llamaroll/LLAMAROLL-LICENSE
RUN ln -s /opt/llamaroll/bin /app
# A container's loopback cannot be reached from outside it. What `docker run -p` publishes is the limit instead.
ENV PATH=/app:$PATH LLAMA_ARG_HOST=0.0.0.0
USER ubuntu
ENTRYPOINT ["/app/llama-server"]
