# From the root of the checkout:
#   docker build -f container/Dockerfile -t curator-cluster .
#   docker build -f container/Dockerfile -t curator-cluster --build-arg BASE_IMAGE=python:3.12-slim .
# CUDA 12 runs on drivers from 525, and CUDA 13 only from 580.
ARG BASE_IMAGE=rapidsai/base:26.06-cuda12-py3.13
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

# RAPIDS images keep /opt/conda for one group, and a site runs the container as its own user. Only what
# others cannot read is touched, because each file that changes is stored a second time.
RUN [ ! -d /opt/conda ] \
    || find /opt/conda ! -type l \( ! -perm -o=r -o -perm -u=x ! -perm -o=x \) -exec chmod o+rX {} +

ENTRYPOINT ["/usr/local/bin/container-entrypoint.sh"]
