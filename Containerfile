# An image of the service, for those who would rather not run it from a node's own copy of narc.
#   podman build -t narc .
#   podman run -v "$PWD":/etc/narc:ro -e NOMAD_ADDR -e NOMAD_TOKEN -p 9090:9090 narc
# It runs as uid 65534, which must be able to read the secrets.
ARG BASE=python:3.13-slim

FROM $BASE AS build
COPY . /src
RUN python3 -m venv /opt/narc && /opt/narc/bin/pip install --no-cache-dir -c /src/requirements-dev.txt /src

FROM $BASE
COPY --from=build /opt/narc /opt/narc
ENV PATH=/opt/narc/bin:$PATH NARC_CONFIG=/etc/narc/narc.toml
USER 65534:65534
EXPOSE 9090
ENTRYPOINT ["narc"]
CMD ["run"]
