# From the root of the checkout:
#   docker build -f container/Dockerfile -t curator-cluster .
#   docker build -f container/Dockerfile -t curator-cluster --build-arg BASE_IMAGE=python:3.12-slim .
ARG BASE_IMAGE=rapidsai/base:26.06-cuda13-py3.13
FROM ${BASE_IMAGE}
ARG EXTRAS=examples,notebook

USER root
# This folder exists only where the base's Python takes no packages, as on Debian. No other variable
# is set: under pyxis and Apptainer, an image's variables beat the job's.
ENV PATH=/opt/curator-cluster/bin:${PATH}
COPY . /tmp/curator-cluster
RUN sh /tmp/curator-cluster/container/install.sh /tmp/curator-cluster "${EXTRAS}" \
    && install -m 755 /tmp/curator-cluster/scripts/container-entrypoint.sh /usr/local/bin/ \
    && rm -rf /tmp/curator-cluster

ENTRYPOINT ["/usr/local/bin/container-entrypoint.sh"]
