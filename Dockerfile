# Any Debian image with Python 3.11 or later and venv will do. Alpine will not: the CEL library has no musl wheel.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
COPY requirements.txt ./
RUN python3 -m venv /opt/onceward \
    && /opt/onceward/bin/pip install --no-cache-dir --requirement requirements.txt
COPY . ./
RUN /opt/onceward/bin/pip install --no-cache-dir --no-deps . \
    && /opt/onceward/bin/pip check

FROM ${BASE}
RUN groupadd --gid 10001 onceward \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/onceward --shell /usr/sbin/nologin onceward \
    && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/onceward /var/cache/onceward
COPY --from=build /opt/onceward /opt/onceward

# The health check and `onceward ops` find the gateway at ONCEWARD_URL. Set it if `listen` has another port.
ENV PATH=/opt/onceward/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONUNBUFFERED=1 \
    XDG_STATE_HOME=/var/lib \
    ONCEWARD_URL=http://127.0.0.1:8484

# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /var/lib/onceward
VOLUME /var/lib/onceward
EXPOSE 8484

# Not /readyz: a restart during a ledger outage would lose the outcomes that are waiting to be saved.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["onceward-alive"]
COPY deploy/onceward-alive /usr/local/bin/

ENTRYPOINT ["onceward"]
CMD ["serve", "--config", "/etc/onceward/onceward.yaml"]
