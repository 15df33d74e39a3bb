FROM python:3.13-slim-trixie

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates git openssh-client wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/source
RUN pip install --no-cache-dir --constraint /opt/source/requirements-dev.txt '/opt/source[mcp,notify,otel]' && rm -rf /opt/source

# A new volume takes its owner from these folders. SeaweedFS's image runs as 1000 too, and so can read its secrets.
RUN useradd --uid 1000 --create-home deadreckon && install -d -o 1000 -g 1000 -m 700 /data /fleet /backups
USER 1000
WORKDIR /home/deadreckon
ENV DEADRECKON_HOME=/data
ENTRYPOINT ["deadreckon"]
